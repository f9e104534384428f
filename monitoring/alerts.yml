# Prometheus rules for a kvferry fleet. They expect one scrape job for each fleet, with its nodes and
# its coordinators, and a scrape at least every 30 s.
groups:
  - name: kvferry-nodes
    rules:
      - alert: KvferryNodeStalled
        expr: kvferry_node_state{state="stalled"} * on (job, instance) group_left (name) kvferry_node_info == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The progress loop of {{ $labels.name }} does not run."
          description: Its peers have given it up. Look at its GPU and its log, and restart it.

      - alert: KvferryNodeRefused
        expr: kvferry_node_state{state="refused"} * on (job, instance) group_left (name) kvferry_node_info == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator refuses {{ $labels.name }}."
          description: Its /readyz gives the cause, which is usually its token or its version.

      - alert: KvferryNodeWithoutCoordinator
        expr: kvferry_node_state{state="unreachable"} * on (job, instance) group_left (name) kvferry_node_info == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} reaches no coordinator."
          description: Its new transfers wait until their deadlines. Its /readyz gives the cause.

      - alert: KvferryNodeStillDraining
        expr: kvferry_node_state{state="draining"} * on (job, instance) group_left (name) kvferry_node_info == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has been draining for 15 minutes."
          description: "`kvferry status --node` shows what it waits for."

      - alert: KvferryTokenRotationUnfinished
        expr: max by (job) (kvferry_tokens) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Nodes have accepted several tokens for an hour.
          description: Remove the old one from the token files.

  - name: kvferry-transfers
    rules:
      - alert: KvferryTransfersFailing
        expr: |
          rate(kvferry_peer_transfers_failed_total[5m])
            / (rate(kvferry_peer_transfers_failed_total[5m]) + rate(kvferry_peer_transfers_done_total[5m]))
            * on (job, instance) group_left (name) kvferry_node_info > 0.05
          and ignoring (name) increase(kvferry_peer_transfers_failed_total[5m]) >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transfers between {{ $labels.name }} and {{ $labels.peer }} fail."
          description: "`kvferry status --failed` gives the causes."

      - alert: KvferryPathStuck
        expr: |
          (min_over_time(kvferry_peer_moving_transfers[2m]) > 0
            unless on (job, instance, peer, direction) rate(kvferry_peer_payload_bytes_total[2m]) > 0)
          * on (job, instance) group_left (name) kvferry_node_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} and {{ $labels.peer }} have bytes to move, and none lands."
          description: Try the paths between their machines with `kvferry link`.

      - alert: KvferryPathFellBack
        expr: increase(kvferry_path_fallbacks_total[10m]) * on (job, instance) group_left (name) kvferry_node_info > 0
        labels: {severity: warning}
        annotations:
          summary: "A path to {{ $labels.name }} has had a fault."
          description: It may be on a slower one now. Its log names the path and the cause.

      - alert: KvferryCorruptChunks
        expr: increase(kvferry_transfers_failed_total{cause="corrupt"}[10m]) * on (job, instance) group_left (name) kvferry_node_info > 0
        labels: {severity: critical}
        annotations:
          summary: "A chunk to or from {{ $labels.name }} was damaged."
          description: Suspect the memory and the NICs on its way.

  - name: kvferry-coordinators
    rules:
      - alert: KvferrySeveralCoordinators
        expr: count by (job) (kvferry_coordinator_without_etcd) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} coordinators serve at once."
          description: Nodes of one do not meet those of another. Stop all but the one that reaches etcd.

      - alert: KvferryCoordinatorWithoutEtcd
        expr: kvferry_coordinator_without_etcd == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The coordinator serves without etcd.
          description: If etcd is down, no standby can take over. Do not restart the coordinator until it is back.

      - alert: KvferryHostsRefused
        expr: kvferry_coordinator_node_states{state="refused"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Hosts that the coordinator keeps refusing: {{ $value }}."
          description: "`kvferry status` lists them, with the cause."

      - alert: KvferryNodesLost
        expr: kvferry_coordinator_node_states{state="lost"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ranks that went without closing, and have not come back: {{ $value }}."
          description: "`kvferry status` lists them, with the cause."
