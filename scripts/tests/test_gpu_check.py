"""The deadline, the summary and the telemetry of gpu-check. These need nothing but Python."""

import os
import tempfile
import time
import unittest
from pathlib import Path

from gpu_check import summary, telemetry
from gpu_check.runner import Result, Runner, Stage, Status
from gpu_check.stages import DEV, KLEIN, Check, in_pytorch, timed


def runner(seconds, said):
    return Runner(os.environ, said.append, "0", time.monotonic() + seconds)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


class Deadline(unittest.TestCase):
    def test_it_stops_a_stage_and_its_children_keeps_what_it_found_and_starts_no_other(self):
        said = []
        with tempfile.NamedTemporaryFile("r") as pid:

            def hang(shell, data):
                data["early"] = 1
                shell.run("sh", "-c", f"echo so far; sleep 600 & echo $! > {pid.name}; wait")

            limited = runner(2, said)
            result = limited.run(Stage("hangs", hang))
            self.assertEqual((result.status, result.data), (Status.OUT_OF_TIME, {"early": 1}))
            self.assertIn("so far", said)
            time.sleep(0.5)
            self.assertFalse(is_running(int(pid.read())))
        self.assertIs(limited.run(Stage("late", lambda *_: self.fail("it ran"))).status, Status.OUT_OF_TIME)

    def test_a_stage_that_hangs_or_fails_leaves_the_next_its_time(self):
        patient = runner(600, [])
        stages = [
            Stage("hangs", lambda shell, _: shell.run("sleep", "600"), patience=0.1),
            Stage("fails", lambda shell, _: shell.run("sh", "-c", "echo why >&2; exit 3")),
            Stage("works", lambda shell, _: shell.run("true")),
        ]
        results = list(map(patient.run, stages))
        self.assertEqual([result.status for result in results], [Status.FAILED, Status.FAILED, Status.PASSED])
        self.assertIn("status 3: why", results[1].reason)

    def test_admission_and_the_headline_times_come_first(self):
        names = [stage.name for stage in Check(Path(), Path(), Path(), False, 0, []).stages()]
        self.assertEqual(names[:4], ["admission", "FLUX.1 dev, BF16", "FLUX.1 dev, FP8", "Klein 4B, Q8_0"])
        self.assertEqual(len(set(names)), len(names))


class Summary(unittest.TestCase):
    def test_the_ratio_is_the_peers_better_time_over_ours_and_a_failed_render_has_no_time(self):
        results = [
            Result(timed(DEV), data={"step": {"seconds": 0.125}}),
            Result(timed(DEV, tuned=True), data={"step": {"seconds": 0.1}}),
            Result(in_pytorch(DEV), data={"eager": {"seconds": 0.2}, "compiled": {"seconds": 0.15}}),
            Result(timed(KLEIN), Status.FAILED, data={"step": {"seconds": 0.05}, "total": {"seconds": 0.3}}),
        ]
        dev, *others = summary.rows(results)
        self.assertEqual((dev.ours_ms, dev.tuned_ms, dev.peer_eager_ms, dev.ratio), (125, 100, 200, 1.5))
        self.assertEqual({row.ours_ms for row in others}, {None})

    def test_clock_and_power_are_those_of_a_busy_card(self):
        samples = "0, 345, 70\n100, 1700, 690\n99, 1650, [N/A]\n100, 1600, 700\n3, 1980, 120\n100, 16"
        self.assertEqual(telemetry.under_load(samples), {"clock_mhz": 1650, "watts": 695})
