# For `promtool test rules`. Each alert is quiet where it should be, and then fires.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 30s

tests:
  - name: a node that is stalled for more than a moment
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_node_state{job="fleet", instance="n:1", state="stalled"}'
        values: 0 1 0 0 1+0x10
    alert_rule_test:
      - {alertname: KvferryNodeStalled, eval_time: 30s}
      - {alertname: KvferryNodeStalled, eval_time: 2m30s}
      - alertname: KvferryNodeStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, state: stalled, severity: critical}
            exp_annotations:
              summary: "The progress loop of decode-0 does not run."
              description: "Its peers have given it up. Look at its GPU and its log, and restart it."

  - name: a node that is refused for more than a moment
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_node_state{job="fleet", instance="n:1", state="refused"}'
        values: 0 1 0 0 1+0x10
    alert_rule_test:
      - {alertname: KvferryNodeRefused, eval_time: 30s}
      - {alertname: KvferryNodeRefused, eval_time: 2m30s}
      - alertname: KvferryNodeRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, state: refused, severity: critical}
            exp_annotations:
              summary: "The coordinator refuses decode-0."
              description: "Its /readyz gives the cause, which is usually its token or its version."

  - name: a node that is unreachable for more than a moment
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_node_state{job="fleet", instance="n:1", state="unreachable"}'
        values: 0 1 0 0 1+0x10
    alert_rule_test:
      - {alertname: KvferryNodeWithoutCoordinator, eval_time: 30s}
      - {alertname: KvferryNodeWithoutCoordinator, eval_time: 2m30s}
      - alertname: KvferryNodeWithoutCoordinator
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, state: unreachable, severity: critical}
            exp_annotations:
              summary: "decode-0 reaches no coordinator."
              description: "Its new transfers wait until their deadlines. Its /readyz gives the cause."

  - name: a drain that does not end
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_node_state{job="fleet", instance="n:1", state="draining"}'
        values: 1+0x40
    alert_rule_test:
      - {alertname: KvferryNodeStillDraining, eval_time: 14m}
      - alertname: KvferryNodeStillDraining
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, state: draining, severity: warning}
            exp_annotations:
              summary: "decode-0 has been draining for 15 minutes."
              description: "`kvferry status --node` shows what it waits for."

  - name: two tokens for an hour
    interval: 4m
    input_series:
      - series: 'kvferry_tokens{job="fleet", instance="n:1"}'
        values: 2+0x20
    alert_rule_test:
      - {alertname: KvferryTokenRotationUnfinished, eval_time: 59m}
      - alertname: KvferryTokenRotationUnfinished
        eval_time: 61m
        exp_alerts:
          - exp_labels: {job: fleet, severity: warning}
            exp_annotations:
              summary: "Nodes have accepted several tokens for an hour."
              description: "Remove the old one from the token files."

  - name: a tenth fails with one peer, a hundredth with another, and a lone transfer with a third
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_peer_transfers_done_total{job="fleet", instance="n:1", peer="bad", direction="receive"}'
        values: 0+9x40
      - series: 'kvferry_peer_transfers_failed_total{job="fleet", instance="n:1", peer="bad", direction="receive"}'
        values: 0+1x40
      - series: 'kvferry_peer_transfers_done_total{job="fleet", instance="n:1", peer="good", direction="receive"}'
        values: 0+99x40
      - series: 'kvferry_peer_transfers_failed_total{job="fleet", instance="n:1", peer="good", direction="receive"}'
        values: 0+1x40
      - series: 'kvferry_peer_transfers_done_total{job="fleet", instance="n:1", peer="quiet", direction="receive"}'
        values: 0+0x40
      - series: 'kvferry_peer_transfers_failed_total{job="fleet", instance="n:1", peer="quiet", direction="receive"}'
        values: 0+0x9 1+0x8 2+0x20
    alert_rule_test:
      - {alertname: KvferryTransfersFailing, eval_time: 5m}
      - alertname: KvferryTransfersFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, peer: bad, direction: receive, severity: warning}
            exp_annotations:
              summary: "10% of the transfers between decode-0 and bad fail."
              description: "`kvferry status --failed` gives the causes."

  - name: nothing lands from one peer, while another is busy and a third has nothing to move
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_peer_moving_transfers{job="fleet", instance="n:1", peer="dead", direction="receive"}'
        values: 2+0x40
      - series: 'kvferry_peer_payload_bytes_total{job="fleet", instance="n:1", peer="dead", direction="receive", path="tls"}'
        values: 0+100x10 1000+0x30
      - series: 'kvferry_peer_moving_transfers{job="fleet", instance="n:1", peer="busy", direction="receive"}'
        values: 2+0x40
      - series: 'kvferry_peer_payload_bytes_total{job="fleet", instance="n:1", peer="busy", direction="receive", path="ucx/rc"}'
        values: 5+0x40
      - series: 'kvferry_peer_payload_bytes_total{job="fleet", instance="n:1", peer="busy", direction="receive", path="tls"}'
        values: 0+100x40
      - series: 'kvferry_peer_moving_transfers{job="fleet", instance="n:1", peer="idle", direction="receive"}'
        values: 0+0x40
      - series: 'kvferry_peer_payload_bytes_total{job="fleet", instance="n:1", peer="idle", direction="receive", path="tls"}'
        values: 5+0x40
    alert_rule_test:
      - {alertname: KvferryPathStuck, eval_time: 6m}
      - alertname: KvferryPathStuck
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, peer: dead, direction: receive, severity: critical}
            exp_annotations:
              summary: "decode-0 and dead have bytes to move, and none lands."
              description: "Try the paths between their machines with `kvferry link`."

  - name: a path falls back once
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_path_fallbacks_total{job="fleet", instance="n:1"}'
        values: 0+0x4 1+0x60
    alert_rule_test:
      - {alertname: KvferryPathFellBack, eval_time: 2m}
      - {alertname: KvferryPathFellBack, eval_time: 20m}
      - alertname: KvferryPathFellBack
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, severity: warning}
            exp_annotations:
              summary: "A path to decode-0 has had a fault."
              description: "It may be on a slower one now. Its log names the path and the cause."

  - name: a damaged chunk among other failures
    interval: 30s
    input_series:
      - series: 'kvferry_node_info{job="fleet", instance="n:1", name="decode-0"}'
        values: 1+0x80
      - series: 'kvferry_transfers_failed_total{job="fleet", instance="n:1", cause="timeout"}'
        values: 0+1x60
      - series: 'kvferry_transfers_failed_total{job="fleet", instance="n:1", cause="corrupt"}'
        values: 0+0x4 1+0x60
    alert_rule_test:
      - {alertname: KvferryCorruptChunks, eval_time: 2m}
      - {alertname: KvferryCorruptChunks, eval_time: 20m}
      - alertname: KvferryCorruptChunks
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "n:1", name: decode-0, cause: corrupt, severity: critical}
            exp_annotations:
              summary: "A chunk to or from decode-0 was damaged."
              description: "Suspect the memory and the NICs on its way."

  - name: a second coordinator in one fleet
    interval: 30s
    input_series:
      - series: 'kvferry_coordinator_without_etcd{job="fleet", instance="c:1"}'
        values: 1+0x20
      - series: 'kvferry_coordinator_without_etcd{job="fleet", instance="c:2"}'
        values: _x10 0+0x10
      - series: 'kvferry_coordinator_without_etcd{job="another", instance="c:3"}'
        values: 0+0x20
    alert_rule_test:
      - {alertname: KvferrySeveralCoordinators, eval_time: 4m}
      - alertname: KvferrySeveralCoordinators
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: fleet, severity: critical}
            exp_annotations:
              summary: "2 coordinators serve at once."
              description: "Nodes of one do not meet those of another. Stop all but the one that reaches etcd."

  - name: etcd stays away
    interval: 30s
    input_series:
      - series: 'kvferry_coordinator_without_etcd{job="fleet", instance="c:1"}'
        values: 0+0x12 1+0x20
    alert_rule_test:
      - {alertname: KvferryCoordinatorWithoutEtcd, eval_time: 6m}
      - {alertname: KvferryCoordinatorWithoutEtcd, eval_time: 11m}
      - alertname: KvferryCoordinatorWithoutEtcd
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "c:1", severity: warning}
            exp_annotations:
              summary: "The coordinator serves without etcd."
              description: "If etcd is down, no standby can take over. Do not restart the coordinator until it is back."

  - name: hosts are refused
    interval: 30s
    input_series:
      - series: 'kvferry_coordinator_node_states{job="fleet", instance="c:1", state="ready"}'
        values: 8+0x20
      - series: 'kvferry_coordinator_node_states{job="fleet", instance="c:1", state="refused"}'
        values: 0 2+0x20
    alert_rule_test:
      - {alertname: KvferryHostsRefused, eval_time: 5m}
      - alertname: KvferryHostsRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "c:1", state: refused, severity: warning}
            exp_annotations:
              summary: "Hosts that the coordinator keeps refusing: 2."
              description: "`kvferry status` lists them, with the cause."

  - name: a rank is lost
    interval: 30s
    input_series:
      - series: 'kvferry_coordinator_node_states{job="fleet", instance="c:1", state="ready"}'
        values: 8+0x20
      - series: 'kvferry_coordinator_node_states{job="fleet", instance="c:1", state="lost"}'
        values: 0 1+0x20
    alert_rule_test:
      - {alertname: KvferryNodesLost, eval_time: 5m}
      - alertname: KvferryNodesLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: fleet, instance: "c:1", state: lost, severity: warning}
            exp_annotations:
              summary: "Ranks that went without closing, and have not come back: 1."
              description: "`kvferry status` lists them, with the cause."
