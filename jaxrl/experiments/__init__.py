"""Many runs: sweeps, searches, their results, figures and videos, and checks beforehand."""
