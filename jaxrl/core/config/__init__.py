"""Configs: how a setting is declared, the groups of settings, and their files."""
