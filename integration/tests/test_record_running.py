"""`perftramp record -p`: every interpreter in the recorded processes is named, or is warned of."""

import os
import signal
from pathlib import Path

from support.attach import switch, target
from support.command import perftramp, restore_default_sigint, warnings
from support.formats import read_folded, weight_under
from support.lab import wait_until


def start_recording(lab, process, name="out.folded"):
    record = [perftramp(), "record", "-p", process.pid, "-o", name]
    recording = lab.start(*record, preexec_fn=restore_default_sigint)
    assert "recording process" in recording.stderr.readline().decode()
    return recording


def stop_recording(lab, recording, name="out.folded"):
    recording.send_signal(signal.SIGINT)
    return warnings(recording.finish()), read_folded(lab.folder / name)


def let_it_work(process, ticks=30):
    def used():
        return int(Path(f"/proc/{process.pid}/stat").read_text().split()[13])

    start = used()
    wait_until(lambda: used() >= start + ticks, "some samples")


def share_under(stacks, *chain):
    return weight_under(stacks, *chain) / sum(stacks.values())


def test_names_stay_on_until_the_last_of_two_recordings_ends(lab):
    process = target(lab, "3.9", "busy")
    first, second = (start_recording(lab, process, it) for it in ["1.folded", "2.folded"])
    let_it_work(process, 10)
    stop_recording(lab, first, "1.folded")
    let_it_work(process)
    said, stacks = stop_recording(lab, second, "2.folded")
    assert said == "" and share_under(stacks, "step") > 0.9
    assert "already off" in switch(lab, "detach", process)


def test_a_recording_that_was_killed_does_not_keep_names_on_after_the_next(lab):
    process = target(lab, "3.9", "busy")
    killed = lab.start(perftramp(), "record", "-p", process.pid, env={"TMPDIR": lab.folder})
    killed.stderr.readline()
    killed.kill()
    killed.wait()
    lab.run(perftramp(), "record", "-p", process.pid, "-d", 0.2)
    assert "already off" in switch(lab, "detach", process)


def test_an_attach_during_a_recording_outlasts_it(lab):
    process = target(lab, "3.9", "busy")
    recording = start_recording(lab, process)
    switch(lab, "attach", process)
    let_it_work(process, 5)
    stop_recording(lab, recording)
    assert "already on" in switch(lab, "attach", process)


def test_workers_that_start_during_the_recording_are_named_or_listed(lab):
    process = target(lab, "3.9", "starting-workers")
    recording = start_recording(lab, process)
    process.write_line("import leaf; [leaf.leaf(0.01) for _ in range(150)]")
    lasting = process.read_line()
    brief = set()
    for _ in range(5):
        process.write_line("pass")
        brief.add(process.read_line())
    lab.pids.update(map(int, [lasting, *brief]))
    said, stacks = stop_recording(lab, recording)
    assert share_under(stacks, "<module>", "<listcomp>", "leaf") > 0.7
    named = {name.split("-")[1] for name in os.listdir(lab.files)}
    listed = {pid for pid in [lasting, *brief] if pid in said}
    assert listed == brief - named != set() and "no function names" in said


def test_a_process_whose_main_thread_has_ended_is_named(lab):
    process = target(lab, "3.9", "without-main-thread")
    state = Path(f"/proc/{process.pid}/stat")
    wait_until(lambda: state.read_text().split()[2] == "Z", "the main thread's end")
    recording = start_recording(lab, process)
    let_it_work(process)
    said, stacks = stop_recording(lab, recording)
    assert said == "" and share_under(stacks, "without_main_thread.<locals>.work", "step") > 0.9
    assert "already off" in switch(lab, "detach", process)
