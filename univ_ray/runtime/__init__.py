"""The only package that talks to Ray: the session, the resource plan and the stages."""
