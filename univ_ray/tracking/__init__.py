"""The only package that talks to MLflow; also the report and the terminal."""
