"""What the connectors of serving engines share, and so must agree on. Imports no engine."""
