# For one installation, scraped by jobs with "caisson" in their names.
groups:
  - name: caisson
    rules:
      - alert: CaissonServiceMissing
        expr: (count(count by (component) (caisson_ready == 1)) or vector(0)) < 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value }} of the five services have a ready process.
          description: Run `caisson doctor`, and read the missing service's log.

      - alert: CaissonProcessDown
        expr: up{job=~".*caisson.*"} == 0 or caisson_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or has not finished starting."
          description: Read its log. A scheduler or vault that never starts may lack its database.

      - alert: CaissonProcessRestarting
        expr: changes(process_start_time_seconds{component!="", job=~".*caisson.*"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} keeps restarting.
          description: Its log says why, unless the kernel killed it for memory.

      - alert: CaissonDatabaseUnreachable
        expr: caisson_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} has no PostgreSQL that takes writes.
          description: Its log gives the cause, unless its connections are all busy.

      - alert: CaissonGaugesMissing
        expr: caisson_census_ok == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} cannot read its gauges.
          description: Alerts that need them cannot fire. Search its log for "cannot read gauges".

      - alert: CaissonCallsFailing
        expr: |
          sum(rate(caisson_calls_total{component="api", protocol!="ingress",
            outcome=~"internal|unavailable|store_unavailable|deadline_exceeded"}[5m]))
          / sum(rate(caisson_calls_total{component="api", protocol!="ingress"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail through no fault of the caller."
          description: Find a failed call in the api's log, and follow its trace id.

      - alert: CaissonCreatesSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (
            rate(caisson_step_seconds_bucket{component="scheduler", step=~"create|claim"}[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One create in ten takes over {{ $value | humanizeDuration }}.
          description: Look at workers' load and at the share of creates that find a warm VM.

      - alert: CaissonOperationStuck
        expr: max(caisson_oldest_operation_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: An operation on a sandbox has gone on for {{ $value | humanizeDuration }}.
          description: It is probably waiting for a worker, the vault or the store.

      - alert: CaissonNoWorker
        expr: max(caisson_workers{state="online"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is online, so no sandbox can start.
          description: Read the vmm's log on a worker.

      - alert: CaissonWorkerOffline
        expr: max(caisson_workers{state="offline"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers offline: {{ $value }}."
          description: "`caisson worker ls` says which."

      - alert: CaissonWorkerUnhealthy
        expr: max(caisson_unhealthy_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers that cannot start VMs: {{ $value }}."
          description: "`caisson worker ls` says which, and why."

      - alert: CaissonFleetNearlyFull
        expr: max(1 - caisson_fleet_room_bytes / (caisson_fleet_empty_room_bytes > 0)) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sandboxes hold {{ $value | humanizePercentage }} of the fleet's room.
          description: Add a worker, or suspend idle sandboxes sooner.

      - alert: CaissonCallsWaiting
        expr: max(caisson_queue_calls{waits_for="room"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls have been waiting for room for ten minutes, {{ $value }} of them now.
          description: "`caisson queue` shows them. Add a worker."

      - alert: CaissonMachinesHeld
        expr: caisson_held_machines > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been stopping VMs for want of memory for five minutes."
          description: Add a worker, or lower vmm.memory_overcommit.

      - alert: CaissonSandboxesLost
        expr: sum(increase(caisson_steps_total{step="lose", outcome="ok"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: More than five sandboxes lost their VMs in 15 minutes.
          description: Each one's state has the reason. One tenant can cause this by crashing guests.

      - alert: CaissonDiskLow
        expr: caisson_disk_free_bytes < 2 * caisson_disk_reserve_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left."
          description: Below vmm.disk_reserve_mib no sandbox starts, and the one that fills the disk is paused.

      - alert: CaissonStoreFailing
        expr: >-
          sum by (instance) (rate(caisson_store_requests_total{outcome!="ok"}[5m]))
          / sum by (instance) (rate(caisson_store_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to S3 fail on {{ $labels.instance }}."
          description: Suspends, snapshots and resumes need the store. Run `caisson doctor` on that worker.

      - alert: CaissonAuditBacklog
        expr: caisson_gateway_audit_backlog > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} audit records wait at {{ $labels.instance }}."
          description: The vault is slow or away. A sandbox with too many waiting has its traffic held.

      - alert: CaissonProxyFailed
        expr: increase(caisson_gateway_proxy_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A proxy of the gateway died or hung on {{ $labels.instance }}."
          description: netgw's log names its tenant. Unless the host ran out of memory, a guest may be attacking it.

      - alert: CaissonAuditLogAltered
        expr: increase(caisson_audit_alterations_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The vault found its audit log altered.
          description: Run `caisson audit --verify`. Restoring an older database also causes this.

      - alert: CaissonCertificateExpiring
        expr: |
          (caisson_certificate_end_time_seconds - time())
          / (caisson_certificate_end_time_seconds - caisson_certificate_start_time_seconds) < 0.15
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The certificate of the {{ $labels.component }} at {{ $labels.instance }} is near its end.
          description: Replace a control service's. A worker renews its own, so read its vmm's log.

      - alert: CaissonServiceOverloaded
        expr: rate(caisson_loop_lag_seconds_sum[5m]) / rate(caisson_loop_lag_seconds_count[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} runs {{ $value | humanizeDuration }} late.
          description: Each service uses one core. Add a replica, or take load off its host.
