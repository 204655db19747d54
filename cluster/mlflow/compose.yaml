# An MLflow server with Postgres, which keeps artifacts in a bucket. See docs/clusters.md.
services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose one}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --username, mlflow]
      interval: 5s
  mlflow:
    build: .
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
    environment:
      PGPASSWORD: ${DATABASE_PASSWORD}
      MLFLOW_DISABLE_TELEMETRY: "true"
    ports: ["${PRIVATE_ADDRESS:-127.0.0.1}:5000:5000"]
    # MLflow takes its own UI for a foreign page unless it is on localhost, as through a tunnel.
    command: >-
      mlflow server --host 0.0.0.0 --port 5000
      --allowed-hosts ${PRIVATE_ADDRESS:-127.0.0.1}:5000,localhost:*,127.0.0.1:*
      --cors-allowed-origins http://${PRIVATE_ADDRESS:-127.0.0.1}:5000
      --backend-store-uri postgresql+psycopg2://mlflow@database/mlflow
      --artifacts-destination ${ARTIFACTS:?such as s3://BUCKET/mlflow}
volumes:
  database: {}
