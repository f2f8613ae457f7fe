rule_files: [alerts.yml]
tests:
  - name: A quiet feed, and a backfill that gains, raise nothing
    interval: 1m
    input_series:
      - { series: 'counterfoil_ok{name="quiet"}', values: 1x120 }
      - { series: 'counterfoil_ready{name="quiet"}', values: 1x120 }
      - { series: 'counterfoil_last_delivered_height{name="quiet"}', values: 100x120 }
      - { series: 'counterfoil_tip_height{name="quiet"}', values: 100+5x120 }
      - { series: 'counterfoil_blocks_behind{name="quiet"}', values: 0x120 }
      - { series: 'counterfoil_ready{name="new"}', values: 0x120 }
      - { series: 'counterfoil_blocks_behind{name="new"}', values: 900000-1000x120 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 2h, exp_samples: [] }
  - name: A stuck pipeline and a slow one each raise their own
    interval: 1m
    input_series:
      - { series: 'counterfoil_ok{name="stuck"}', values: 0x120 }
      - { series: 'counterfoil_ready{name="slow"}', values: 0x120 }
      - { series: 'counterfoil_blocks_behind{name="slow"}', values: 0+5x120 }
    promql_expr_test:
      - expr: sum by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="CounterfoilStuck", name="stuck"}', value: 1 }
          - { labels: '{alertname="CounterfoilFallingBehind", name="slow"}', value: 1 }
