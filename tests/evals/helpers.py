from tests.support.hubs import wait_for


def finished(hub, run_id):
    return wait_for(lambda: (run := hub.ok("GET", f"/admin/evals/{run_id}"))["status"] != "running" and run)
