global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List every gateway. If they were scraped through a load balancer, their counters would be mixed up.
  - job_name: kvgate
    static_configs:
      - targets: ["gateway:8080"]
