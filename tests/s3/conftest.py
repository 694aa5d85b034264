import os
import uuid

import boto3
import psutil
import pytest

from smdebug_lite.core import environment
from smdebug_lite.storage.s3.spool import UPLOADER, Spool
from tests.aws import aws_variables
from tests.s3.server import Server


@pytest.fixture(scope="session")
def shared_server():
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def server(shared_server, monkeypatch, tmp_path, clean_environment):
    """The S3 that boto3 finds. Afterwards, the uploaders that the test has left are ended."""
    for name, value in aws_variables(shared_server.port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(environment.SPOOL_DIR, str(tmp_path / "spools"))
    yield shared_server
    shared_server.interfere = None
    shared_server.start()
    for note in tmp_path.glob(f"*/*/{UPLOADER}/*"):
        if Spool(str(note.parent.parent)).has(UPLOADER):
            psutil.Process(int(note.name.split("_")[0])).kill()


class Bucket:
    """Read with boto3 itself."""

    def __init__(self):
        self.name, self.client = f"b{uuid.uuid4().hex}", boto3.session.Session().client("s3")
        self.client.create_bucket(Bucket=self.name)
        self.run = f"s3://{self.name}/run"

    def listing(self, prefix="run/"):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def download(self, folder):
        for key in self.listing():
            os.makedirs((folder / key).parent, exist_ok=True)
            (folder / key).write_bytes(self.read(key))
        return folder / "run"

    def upload(self, folder, prefix="run"):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            key = f"{prefix}/{path.relative_to(folder)}"
            self.client.put_object(Bucket=self.name, Key=key, Body=path.read_bytes())


@pytest.fixture
def bucket(server):
    return Bucket()
