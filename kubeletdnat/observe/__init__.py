"""What we tell people and Prometheus: logs, metrics, health, and the probe."""
