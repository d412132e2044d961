"""The step that serves every rule, and the options around it."""
