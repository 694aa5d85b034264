"""The upload under odd servers, credentials and timing. It runs in this process where it can."""

import os
import shutil
import threading
import time
from dataclasses import replace
from urllib.parse import parse_qs

import numpy as np
import pytest

from smdebug_lite.cli import main
from smdebug_lite.core import environment
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import read_attempt
from smdebug_lite.storage.index import StepIndex
from smdebug_lite.storage.places import Places
from smdebug_lite.storage.s3 import destination, spool, store, uploader
from smdebug_lite.storage.s3.mirror import Mirror
from smdebug_lite.storage.s3.spool import Spool
from smdebug_lite.storage.s3.store import Refused, S3Store
from smdebug_lite.storage.s3.upload import Upload
from smdebug_lite.storage.stop_request import OFFERS, offer_step, request_stop
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import ToyHook
from tests.s3.test_recording import EVERY_STEP, assert_whole, train
from tests.waiting import wait_until

SECRET = np.full(8, 12345.678, np.float32)


def record(folder, steps, **options):
    with ToyHook(folder, **EVERY_STEP, **options) as hook:
        train(hook, steps)
    return str(folder)


def record_a_batch(folder):
    with ToyHook(folder, **EVERY_STEP) as hook:
        hook.run(w=SECRET)
    store, key = LocalStore(str(folder)), layout.index_file(0, "worker_0")
    index = StepIndex.decode(store.read(key), 0)
    index.private = ["w"]
    store.put(key, index.encode())
    return str(folder)


def contents(bucket):
    return {key: bucket.read(key) for key in bucket.listing()}


def leaks(bucket):
    return [key for key, data in contents(bucket).items() if SECRET.tobytes() in data]


@pytest.fixture
def own_spool(bucket):
    """A spool with no uploader."""
    own = Spool.of(bucket.run)
    own.create(bucket.run)
    return own


def test_a_job_that_comes_and_goes_during_the_last_pass_is_not_deleted(bucket, own_spool):
    serving, jobs = uploader.Uploader(own_spool), [2]
    send = serving._upload.send

    def slow_pass(everything):
        send(everything)
        if jobs:
            own_spool.create(bucket.run)
            record(own_spool.run.root, jobs.pop())

    serving._upload.send = slow_pass
    serving.serve()
    assert_whole(bucket.run, 2)
    assert Spool.all() == []


def test_steps_left_on_one_host_never_replace_those_of_a_later_start(bucket, tmp_path, capsys):
    first = LocalStore(str(tmp_path / "first"))
    with ToyHook(first.root, **EVERY_STEP) as hook:
        train(hook, 3)
        hook.flush()
        upload = Upload(first, S3Store(bucket.run), lambda nbytes: None)
        upload.send(everything=True)
        train(hook, 4)
    key, remote = layout.attempt_file(0, "worker_0"), S3Store(bucket.run)
    remote.put(key, replace(read_attempt(remote, key), machine="another").encode())
    with ToyHook(bucket.run, resume=True, **EVERY_STEP) as hook:
        train(hook, 1, size=7)
    before = contents(bucket)
    assert main(["sync", first.root, bucket.run]) == 2
    assert "was resumed at step" in capsys.readouterr().err and contents(bucket) == before


def test_a_run_of_smdebugs_is_resumed(bucket, smdebug_run, warned):
    bucket.upload(folder := smdebug_run("session_hook"))
    steps = create_trial(folder).steps()
    record(bucket.run, 2, resume=True)
    assert warned == [] and create_trial(bucket.run).steps() == [
        *steps,
        steps[-1] + 1,
        steps[-1] + 2,
    ]


def test_sync_mixes_no_runs(bucket, tmp_path, smdebug_run, monkeypatch):
    theirs = smdebug_run("session_hook")
    with ToyHook(tmp_path / "scalars") as hook:
        hook.save_scalar("x", 1)
    assert main(["sync", str(tmp_path / "scalars"), bucket.run]) == 0
    before = contents(bucket)
    assert main(["sync", str(theirs), bucket.run]) == 2
    with monkeypatch.context() as patch:  # A worker whose name the other job does not have.
        patch.setenv("RANK", "3")
        patch.setenv("WORLD_SIZE", "4")
        (tmp_path / "larger").mkdir()
        larger = record(tmp_path / "larger", 1, include_workers="all")
    assert main(["sync", larger, bucket.run]) == 2 and contents(bucket) == before

    # Two runs of one script have the same index files in smdebug, and differ in their times.
    assert main(["sync", str(theirs), f"{bucket.run}-2"]) == 0
    assert main(["sync", str(theirs), f"{bucket.run}-2"]) == 0
    events = min(theirs.glob("events/*/*.tfevents"))
    events.write_bytes(events.read_bytes()[:14] + b"\xff\xfe" + events.read_bytes()[16:])
    assert main(["sync", str(theirs), f"{bucket.run}-2"]) == 2


def test_sync_sends_no_series_or_step_again(bucket, server, tmp_path):
    folder = record(tmp_path / "a", 3, export_tensorboard=True)
    assert main(["sync", folder, bucket.run]) == 0
    server.requests.clear()
    assert main(["sync", folder, bucket.run]) == 0
    tops = {request.path.split("/")[3] for request in server.requests if request.method == "PUT"}
    assert not tops & {"series", "events", "index", "tensorboard"}


def test_batches_in_backups_and_damaged_steps_stay_behind(bucket, tmp_path, warned):
    folder = record_a_batch(tmp_path / "a")
    shutil.copytree(f"{folder}/events", f"{folder}/events.bak")
    record_a_batch(f"{folder}/inner")
    assert main(["sync", folder, bucket.run]) == 0 and leaks(bucket) == []
    assert "events.bak" in warned[0]
    for number, key in enumerate(
        [layout.event_file(0, "worker_0"), layout.index_file(0, "worker_0")]
    ):
        os.truncate(f"{folder}/{key}", os.path.getsize(f"{folder}/{key}") - 2)
        assert main(["sync", folder, f"{bucket.run}/{number}"]) == 0 and leaks(bucket) == []
        assert main(["verify", f"{bucket.run}/{number}"]) == 1
    assert sum("is damaged" in message and "not sent" in message for message in warned) == 2


def test_batches_are_set_aside_where_there_are_no_links(bucket, own_spool, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    record_a_batch(own_spool.run.root)
    own_spool.batches.put(layout.event_file(0, "worker_0"), b"an earlier run's")
    monkeypatch.setattr(os, "link", refuse)
    uploader.Uploader(own_spool).serve()
    assert leaks(bucket) == [] and main(["sync", "--batches"]) == 0 and len(leaks(bucket)) == 1


def test_leave_to_upload_batches_ends_with_its_job(bucket, own_spool, monkeypatch):
    monkeypatch.setattr(destination, "start_uploader", lambda spool: None)
    first = destination.Hold(bucket.run)
    first.send_batches()
    destination.Hold(bucket.run).release(wait=False)
    assert own_spool.files.exists(spool.WITH_BATCHES)
    first.release(wait=False)
    destination.Hold(bucket.run).release(wait=False)
    assert not own_spool.files.exists(spool.WITH_BATCHES)


def test_a_refused_start_keeps_what_waits_and_each_run_has_its_spool(bucket, server, monkeypatch):
    monkeypatch.setattr(destination, "start_uploader", lambda spool: None)
    places = Places()
    assert places.store(f"{bucket.run}/a").root != places.store(f"{bucket.run}/a/b").root
    places.store(f"{bucket.run}/a").put("system/samples.json", b"{}")
    places.release(wait=False)
    server.interfere = lambda request: (403, "AccessDenied")
    with pytest.raises(Refused):
        destination.Hold(f"{bucket.run}/a")
    assert Spool.of(f"{bucket.run}/a").run.exists("system/samples.json")


def test_uploaded_traces_make_room_for_steps(bucket, monkeypatch):
    monkeypatch.setenv(environment.SPOOL_BYTES, str(1 << 20))
    (own := Spool.of(bucket.run)).create(bucket.run)
    own.run.put("framework/pevents/trace.json", bytes(1 << 19))
    assert uploader.Uploader(own)._pass(everything=False)
    assert own.size() < 1000 and len(bucket.read("run/framework/pevents/trace.json")) == 1 << 19


def test_a_stop_and_its_answers_pass_an_upload_that_hangs(bucket, server):
    hanging, go_on = threading.Event(), threading.Event()

    def hang(request):
        if "/events/" in request["PATH_INFO"]:
            hanging.set()
            go_on.wait(120)

    server.interfere = hang
    local, remote = Spool.of(bucket.run).run, S3Store(bucket.run)
    with ToyHook(bucket.run, **EVERY_STEP) as hook:
        try:
            train(hook, 2)
            assert hanging.wait(120)
            request_stop(remote, "Enough.")
            offer_step(remote, 0, 1, 9)
            offer_step(local, 0, 0, 8)
            wait_until(lambda: hook._session.stop.requested, 60)
            wait_until(lambda: local.names(OFFERS) == remote.names(OFFERS) == {"0_0_8", "0_1_9"})
        finally:
            go_on.set()


def test_renewed_keys_are_taken_up(bucket, server, tmp_path, monkeypatch):
    def write_keys(name):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={name}\naws_secret_access_key=x"
        )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    store = S3Store(bucket.run)
    server.interfere = lambda r: "=old/" in r["HTTP_AUTHORIZATION"] and (400, "ExpiredToken")
    with pytest.raises(Refused, match="no AWS credentials"):
        store.put("a", b"1")
    write_keys("old")
    for call in (lambda: store.put("a", b"1"), lambda: store.size("a")):
        with pytest.raises(Refused, match="Renew them"):
            call()
    write_keys("new")
    store.put("a", b"1")
    assert store.read("a") == b"1"


def test_a_server_that_denies_missing_objects_and_lacks_conditional_writes(bucket, server):
    def strict(request):
        key = request["PATH_INFO"].split("/", 2)[2:]
        if key and request["REQUEST_METHOD"] in ("GET", "HEAD") and key[0] not in bucket.listing():
            return 403, "AccessDenied"
        return "HTTP_IF_NONE_MATCH" in request and (501, "NotImplemented")

    server.interfere = strict
    assert_whole(record(bucket.run, 2), 2)
    server.interfere = lambda request: "/run/" in request["PATH_INFO"] and (403, "AccessDenied")
    with pytest.raises(Refused, match="is denied"):
        S3Store(bucket.run).read(layout.RUN_FILE)


@pytest.mark.parametrize("answer", [(501, "NotImplemented"), (400, "InvalidArgument")])
def test_a_server_that_rejects_checksums_gets_the_setting_named(bucket, server, answer):
    server.interfere = lambda request: request["REQUEST_METHOD"] == "PUT" and answer
    with pytest.raises(SMDebugRuntimeError, match="AWS_REQUEST_CHECKSUM_CALCULATION"):
        ToyHook(bucket.run)


def test_a_key_that_no_file_can_have_is_passed_over(bucket):
    for key in (f"system/{'x' * 300}", "system/a.json"):
        S3Store(bucket.run).put(key, b"1")
    mirror = Mirror.of(bucket.run)
    assert list(LocalStore(mirror.folder).walk()) == [("system/a.json", 1)]


def test_a_failure_of_any_kind_is_told_and_tried_again(bucket, own_spool, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("The refreshed credentials are still expired.")

    record(own_spool.run.root, 1)
    serving = uploader.Uploader(own_spool)
    with monkeypatch.context() as patch:
        patch.setattr(S3Store, "put", fail)
        assert not serving._pass(everything=True)
    assert b"still expired" in own_spool.files.read(spool.STATUS) and serving._pass(everything=True)
    assert_whole(bucket.run, 1)


def test_an_attempts_end_never_arrives_before_its_last_scalars(bucket, tmp_path, monkeypatch):
    hook = ToyHook(tmp_path / "a")
    hook.save_scalar("x", 0)
    hook.flush()
    upload = Upload(LocalStore(str(tmp_path / "a")), S3Store(bucket.run), lambda nbytes: None)
    upload.send(everything=False)
    upload.sent.pop(attempt := layout.attempt_file(0, "worker_0"))  # As though it were due again.
    keys = upload._keys

    def end_meanwhile(tops):
        hook.save_scalar("y", 1)
        hook.close()
        return keys(tops)

    monkeypatch.setattr(upload, "_keys", end_meanwhile)
    upload.send(everything=False)
    assert read_attempt(S3Store(bucket.run), attempt).end_us
    series = layout.series_file(0, 0, "worker_0")
    assert bucket.read(f"run/{series}") == (tmp_path / "a" / series).read_bytes()


def test_closing_waits_out_a_burst_of_errors(bucket, server, warned):
    with ToyHook(bucket.run, **EVERY_STEP) as hook:
        train(hook, 3)
        calm = time.monotonic() + 4
        server.interfere = lambda environ: (503, "SlowDown") if time.monotonic() < calm else None
    assert_whole(bucket.run, 3)
    assert not any("Not all has reached" in warning for warning in warned)


def test_a_directory_bucket_lists_only_folders(bucket, server, monkeypatch, tmp_path):
    def refuse(environ):
        prefix = parse_qs(environ["QUERY_STRING"]).get("prefix", ["/"])[0]
        return None if prefix.endswith("/") else (400, "InvalidRequest")

    # Under a directory bucket's real name, boto3 would ask this server for a session.
    monkeypatch.setattr(store, "_DIRECTORY_BUCKETS", (bucket.name,))
    server.interfere = refuse
    assert main(["sync", record(tmp_path / "run", 2), bucket.run]) == 0
    assert_whole(bucket.run, 2)


def test_a_slow_answer_for_one_address_holds_up_no_other(bucket, server):
    asked, answered, given_up = threading.Event(), threading.Event(), []

    def stall(environ):
        if "slow" in environ["QUERY_STRING"]:
            asked.set()
            given_up.extend([] if answered.wait(20) else [environ])

    server.interfere = stall
    waiting = threading.Thread(target=record, args=[f"{bucket.run}-slow", 1])
    waiting.start()
    asked.wait(60)
    record(bucket.run, 1)
    assert not given_up
    answered.set()
    waiting.join()
    assert_whole(bucket.run, 1)


def test_a_folder_that_appears_during_a_pass_is_not_taken_for_a_file(bucket, tmp_path):
    with ToyHook(tmp_path / "run", **EVERY_STEP) as hook:
        upload = Upload(LocalStore(hook.out_dir), S3Store(bucket.run), lambda nbytes: None)
        claim = upload.claim.make  # It comes between the listing and the sending.
        upload.claim.make = lambda own: (train(hook, 1), hook.flush(), claim(own))
        upload.send(everything=True)
        upload.claim.make = claim
    upload.send(everything=True)
    assert_whole(bucket.run, 1)


def test_batches_that_were_withheld_are_deleted_after_a_week(bucket, own_spool):
    record_a_batch(own_spool.run.root)
    uploader.Uploader(own_spool).serve()
    assert main(["sync"]) == 0 and any(own_spool.batches.walk())
    for key, _ in own_spool.batches.walk():
        os.utime(own_spool.batches.path(key), (time.time() - 8 * 86_400,) * 2)
    record(f"{bucket.run}-2", 1)
    assert Spool.all() == [] and not leaks(bucket)
