"""What records say beyond what they store."""


async def test_a_sandbox_shows_the_name_behind_its_snapshots_id(scheduler, worker):
    first = await scheduler.create()
    named = await scheduler.snapshot(first, name="ready")
    unnamed = await scheduler.snapshot(first)
    made = [first, *[await scheduler.create(template=each.id) for each in (named, unnamed)]]
    assert [(box.template, box.template_name) for box in made] == [
        ("base", "base"),
        (named.id, "ready"),
        (unnamed.id, unnamed.id),
    ]


async def test_usage_shows_the_least_quota_above_a_scope(scheduler):
    await scheduler.call("SetQuota", scope="acme", quota={"sandboxes": 5, "cpus": 9})
    await scheduler.call("SetQuota", scope="acme/ci", quota={"sandboxes": 7, "cpus": 2})
    await scheduler.call("SetQuota", scope="acme2", quota={"memory_mib": 1})
    usage = (await scheduler.call("GetUsage", caller="acme/ci/job")).usage
    limits = {field.name: most for field, most in usage.effective_quota.ListFields()}
    assert limits == {"sandboxes": 5, "cpus": 2} and not usage.quota.ListFields()
