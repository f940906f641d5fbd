from tests.support.helpers import run_script


def test_shutdown_hooks_run_once_in_stage_order_before_earlier_exit_handlers():
    output = run_script("""
        import atexit
        from ldai._concurrency.lifecycle import ShutdownStage, register_shutdown_hook
        register_shutdown_hook(ShutdownStage.JUDGING, lambda timeout: print("judging"))
        atexit.register(print, "application")
        hook = lambda timeout: print("events")
        register_shutdown_hook(ShutdownStage.EVENTS, hook)
        register_shutdown_hook(ShutdownStage.EVENTS, hook)
        register_shutdown_hook(ShutdownStage.JOURNAL, lambda timeout: print("journal"))
    """)
    assert output.split() == ["judging", "journal", "events", "application"]


def test_shutdown_hooks_share_one_timeout():
    output = run_script("""
        import time
        from ldai._concurrency import lifecycle
        timeouts = []
        for stage in lifecycle.ShutdownStage:
            hook = lambda timeout: timeouts.append(timeout) or time.sleep(timeout or 0)
            lifecycle.register_shutdown_hook(stage, hook)
        lifecycle.finish_pending_work(0.05)
        print(timeouts[1:])
    """)
    assert output == "[0]\n"
