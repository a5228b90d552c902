# Scrapes every node of the Ray cluster whose dashboard is at head:8265. Both steps need Ray's token.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: ray
    authorization: {type: Bearer, credentials_file: /secrets/token}
    http_sd_configs:
      - url: http://head:8265/api/prometheus/sd
        refresh_interval: 5s
        authorization: {type: Bearer, credentials_file: /secrets/token}
