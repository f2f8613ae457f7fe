# Prometheus rules. None looks at the age of the last event: a contract may be quiet for months.
groups:
  - name: counterfoil
    rules:
      - alert: CounterfoilDown
        expr: up{job="counterfoil"} == 0
        for: 2m
        annotations:
          summary: Counterfoil does not answer
      - alert: CounterfoilStuck
        expr: counterfoil_ok == 0
        for: 2m
        annotations:
          summary: "{{ $labels.name }} handles no pages. /health has the reason"
      - alert: CounterfoilFallingBehind
        expr: counterfoil_ready == 0 and deriv(counterfoil_blocks_behind[15m]) > 0
        for: 15m
        annotations:
          summary: "{{ $labels.name }} is slower than its chain"
      - alert: CounterfoilRejects
        expr: delta(counterfoil_rejects[15m]) > 0
        annotations:
          summary: "{{ $labels.name }} has kept events raw, because they do not decode"
      - alert: CounterfoilWebhooksFailing
        expr: counterfoil_webhook_failing == 1
        for: 10m
        annotations:
          summary: "The receiver of {{ $labels.queue }} fails, and its messages wait"
      - alert: CounterfoilArchiveFailing
        expr: counterfoil_archive_failing == 1
        for: 10m
        annotations:
          summary: "{{ $labels.name }} cannot use its archive"
