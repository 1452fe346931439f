"""Loading, stopping, threads and processes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import m3

# It would take hours, so a test that fails to stop it never ends.
ENDLESS = {"instrumental": True, "duration": 360, "min_duration": 360, "steps": 1000, "step_tolerance": 0, "takes": 4}
pytestmark = pytest.mark.filterwarnings("ignore:The demo model is a toy")
on_unix = pytest.mark.skipif(os.name != "posix", reason="it needs signals or fork")


class Stop(Exception):
    pass


def stop(_):
    raise Stop


def short(model, seed=1):
    return model.generate("slow", instrumental=True, duration=1, steps=1, seed=seed)[0].audio


def test_a_callback_or_a_dropped_stream_stops_the_work(model):
    before = short(model)
    with pytest.raises(Stop) as _holds_the_traceback:
        model.generate("slow", progress=stop, **ENDLESS)
    assert np.array_equal(short(model), before)
    next(model.stream("slow", **ENDLESS))
    assert np.array_equal(short(model), before)


@on_unix
def test_ctrl_c_ends_a_wait_in_which_nothing_is_heard_and_other_threads_run(model):
    busy = model.stream("slow", **ENDLESS)
    next(busy)
    # This call only waits for its turn. With the GIL held, the timer's thread could not send the signal.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        short(model)
    busy.close()
    assert short(model).size


def test_a_with_block_stops_a_stream_whose_reader_then_learns_of_it():
    with m3.Model(demo=True, backend="cpu") as model:
        stream = model.stream("slow", **ENDLESS)
        next(stream)
    with pytest.raises(m3.Error, match="cancelled"):
        list(stream)


def test_threads_take_turns(model):
    with ThreadPoolExecutor(3) as threads:
        songs = list(threads.map(lambda seed: short(model, seed), range(3)))
    assert all(np.array_equal(song, short(model, seed)) for seed, song in enumerate(songs))


def test_a_converted_package_loads_unloads_and_loads_again():
    heard = []
    package = m3.convert(demo=True, out="package", type=["f16", "q8_0"], slim_head=True, progress=heard.append)
    assert package.variants == ("f16-slim", "q8_0-slim") and (heard[-1].stage, heard[-1].fraction) == ("convert", 1)
    model = m3.Model(package, variant="f16-slim", backend="cpu", threads=1)
    before = short(model)
    maps = Path("/proc/self/maps")

    def is_mapped():
        return str(package.path.resolve()) in maps.read_text()

    assert not maps.exists() or is_mapped()
    model.unload()
    assert not maps.exists() or not is_mapped()
    os.chdir(package.path)
    assert np.array_equal(short(model), before) and model.variant == "f16-slim"


def test_a_stopped_conversion_frees_its_folder():
    with pytest.raises(Stop):
        m3.convert(demo=True, out="package", progress=stop)
    assert m3.convert(demo=True, out="package", threads=1).variants == ("q8_0",)


def test_loading_errors_have_their_types():
    for call, kind, words in [
        (lambda: m3.Model(), m3.NotFoundError, "convert"),
        (lambda: m3.Model("./absent"), m3.NotFoundError, "absent"),
        (lambda: m3.Model("x", demo=True), m3.InvalidError, "not both"),
        (lambda: m3.Model(demo=True, backend="tpu"), m3.InvalidError, "wgpu"),
        (lambda: m3.Model(demo=True, backend="wgpu"), m3.BackendError, "backend"),
        (lambda: short(m3.Model(demo=True, backend="cpu", memory_limit="1MB")), m3.DoesNotFitError, "memory"),
        (lambda: m3.convert(demo=True, type="q9"), m3.InvalidError, "q8_0"),
        (lambda: m3.convert("./absent", out="package"), m3.Error, "absent"),
    ]:
        with pytest.raises(kind, match=words):
            call()


@on_unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_fork_refuses_rather_than_hangs(model, is_its_own):
    if (child := os.fork()) == 0:
        try:
            short(m3.Model(demo=True) if is_its_own else model)
        finally:
            os._exit(7 if sys.exc_info()[0] is m3.BackendError else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_python_ends_cleanly_with_a_song_under_way():
    code = f"import m3; song = m3.Model(demo=True, backend='cpu').stream('slow', **{ENDLESS}); next(song)"
    ended = subprocess.run(
        [sys.executable, "-W", "ignore:The demo model is a toy", "-c", code],
        capture_output=True,
        timeout=300,
        check=False,
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_toy_says_so_however_it_is_opened():
    subprocess.run(command("convert", "--demo", "--out", "package"), check=True)
    with pytest.warns(m3.NoticeWarning, match="music box"):
        m3.Model("package", backend="cpu")
    with pytest.warns(m3.NoticeWarning, match="not speech"):
        m3.Speaker(demo=True, backend="cpu")


def command(name, *words):
    code = f"import sys, m3._programs as p; status = p.{name}(); assert 'numpy' not in sys.modules; sys.exit(status)"
    return [sys.executable, "-c", code, *words]


def test_the_wheels_commands_are_the_programs():
    subprocess.run(command("convert", "--demo", "--out", "package"), check=True)
    words = [
        "--model",
        "package",
        "--caption",
        "slow",
        "--instrumental",
        "--duration",
        "1",
        "--seed",
        "1",
        "--out",
        "-",
    ]
    ours = subprocess.run(command("run", *words), check=True, capture_output=True).stdout
    assert len(ours) > 10_000 and ours == subprocess.run(["m3-run", *words], capture_output=True, check=True).stdout
    assert subprocess.run(command("run", "--steps"), check=False).returncode == 2


@on_unix
def test_the_wheels_command_answers_ctrl_c():
    with subprocess.Popen(command("run", "batch", "-", "--demo"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert any(b"ready" in line for line in run.stdout)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 1


def test_the_keywords_keep_up_with_the_programs_options():
    def options(*words):
        text = subprocess.check_output([*words, "--help"], encoding="utf-8")
        flags = (line.split("--")[1].split()[0] for line in text.splitlines() if line.startswith(("      --", "  -")))
        return {flag.split("[")[0].replace("-", "_") for flag in flags} - {"help", "version", "quiet"}

    def keywords(*kinds):
        return {name.rstrip("_") for kind in kinds for name in kind.__annotations__}

    arguments = {"model", "demo", "caption", "lyrics", "text", "voices", "subtitles", "overwrite"}
    for_terminals = {"out", "out_dir", "format", "no_lora", "no_tags", "print_prompt", "dry_run", "profile", "metrics"}
    for_terminals |= {"yes"}
    missing = options("m3-run") - keywords(m3.SongOptions, m3.LoadOptions, m3.FileOptions)
    assert missing - arguments - for_terminals == {"force", "trace"}
    missing = options("m3-run", "speak") - keywords(m3.SpeechOptions, m3.LoadOptions, m3.FileOptions)
    assert missing - arguments - for_terminals == {"batch"}
    assert options("m3-convert") - keywords(m3.ConvertOptions) == {"dry_run", "json"}
