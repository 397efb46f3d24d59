"""Recording a policy as it plays."""
