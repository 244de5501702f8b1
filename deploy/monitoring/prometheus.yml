# Scrapes an installation on this host that has `port = 9470` under [metrics].
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml
  - scaling.yml

scrape_configs:
  - job_name: caisson
    static_configs:
      - targets:
          - 127.0.0.1:9470
          - 127.0.0.1:9471
          - 127.0.0.1:9472
          - 127.0.0.1:9473
          - 127.0.0.1:9474
