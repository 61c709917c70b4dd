"""A pytest plug-in that prints each failure and measurement at once, as the machines are slow."""


def pytest_runtest_logreport(report):
    if report.when == "call":
        measured = "".join(f" {name}={value}" for name, value in report.user_properties)
        print(f" [{report.duration:.0f} s]{measured}", end="", flush=True)
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
