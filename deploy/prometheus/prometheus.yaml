global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: inferloom
    # The compose files write this one.
    file_sd_configs:
      - files: [targets.yaml]
