# How many workers the fleet should have. See docs/operating/autoscaling.md.
groups:
  - name: caisson-scaling
    rules:
      # The share of the fleet's room that is taken or waited for. Above 1, calls are queueing.
      # Calls that wait for a quota are left out, since no worker would help them.
      - record: caisson:fleet_load
        expr: >
          max(
            (caisson_fleet_empty_room_bytes - caisson_fleet_room_bytes
              + ignoring (waits_for) caisson_queue_memory_bytes{waits_for="room"})
            / (caisson_fleet_empty_room_bytes > 0)
          )

      # Enough workers like today's for a load of 0.8, and one at least.
      - record: caisson:workers_wanted
        expr: >
          clamp_min(
            ceil(max(caisson_serving_workers) * caisson:fleet_load / 0.8)
              or max(caisson_serving_workers),
            1
          )
