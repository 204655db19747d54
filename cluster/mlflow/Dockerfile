FROM python:3.11-slim
RUN pip install --no-cache-dir 'mlflow>=3.18' boto3 google-cloud-storage psycopg2-binary
USER nobody
WORKDIR /tmp
