# Prometheus rules. They expect the jobs seine-agent and seine-controller, and a label `node`.
groups:
  - name: seine
    rules:
      - alert: SeineAgentDown
        expr: up{job="seine-agent"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} does not answer."
          description: "Its Pods keep their network, but new Pods cannot start there. Run `seine status`."
      - alert: SeineNoLeader
        expr: max(seine_controller_serving) == 0 or absent(seine_controller_serving)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No controller serves the agents."
          description: "Changes of policy and Egress wait, and new Pods may not start. Run `seine status`."
      - alert: SeineAgentDisconnected
        expr: seine_controller_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} has no controller."
          description: "It enforces the last policies that it got. Run `seine status`."
      - alert: SeineDatapathDown
        expr: seine_datapath_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Open vSwitch on {{ $labels.node }} does not forward."
          description: "See the seine-ovs Pod on that Node."
      - alert: SeineSyncLagging
        expr: seine_sync_lag_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The kernel on {{ $labels.node }} lacks {{ $labels.kind }} rows."
          description: "`seine status` has the row and the error."
      - alert: SeineTableAlmostFull
        expr: seine_table_entries / seine_table_capacity > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The table of {{ $labels.table }} on {{ $labels.node }} is over 90% full."
          description: "Raise its size under `ebpf` or `ovs` in the Helm values."
      - alert: SeineDropsForLackOfRoom
        expr: rate(seine_drops_total{reason=~"table_full|no_source_port|internal"}[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} drops packets as {{ $labels.reason }}."
          description: "`seine watch --verdict dropped` shows whose they are."
      - alert: SeineEgressWithoutOwner
        expr: rate(seine_drops_total{reason="no_egress_owner"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.node }} have an Egress IP that no Node holds."
          description: "`seine get egress` says why."
      - alert: SeineEgressFlapping
        expr: sum(increase(seine_egress_failovers_total[30m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Egress IPs keep failing over."
          description: "`seine get memberlist` shows which Nodes lose each other."
      - alert: SeinePolicyNotEnforced
        expr: max by (phase) (seine_controller_policies{phase=~"Failed|Pending"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} policies are {{ $labels.phase }}."
          description: "`seine get networkpolicy` says why."
      - alert: SeinePolicyStuck
        expr: max(seine_controller_policies{phase="Realizing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some policy has been short of a Node for 15 minutes."
          description: "`seine get networkpolicy` names the Nodes that lag."
