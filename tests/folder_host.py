"""Runs the sandbox's loaders and job kinds in the test's own process, on real files."""

import hashlib
import io
import json

import torch

from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_common.wire import tensors
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.job import Job


class FolderHost:
    def __init__(self, folder):
        self.scratch = folder / "scratch"
        self.blobs = folder / "blobs"
        self.scratch.mkdir()
        self.blobs.mkdir()
        self.code, self.warnings = {}, {}
        self.steps = []
        self.kinds = {}

    def add(self, content):
        """Store bytes or text, and return the FILE that names them."""
        content = content.encode() if isinstance(content, str) else content
        digest = "sha256:" + hashlib.sha256(content).hexdigest()
        (self.blobs / digest).write_bytes(content)
        return {"blob": digest}

    def add_tensors(self, tree):
        buffer = io.BytesIO()
        tensors.write(tree, buffer)
        return self.add(buffer.getvalue())

    def add_result(self, kind, tree):
        """Store what a job of this kind returned as its tensors, and return what names it."""
        job_id = f"{len(self.kinds):020x}"
        self.kinds[job_id] = kind
        with (self.blobs / job_id).open("wb") as file:
            tensors.write(tree, file)
        return {"job": job_id}

    def job(self, on="cpu", pieces=1, **fields):
        return Job(JOB_REQUEST.validate_json(json.dumps(fields)), torch.device(on), self, pieces)

    def open(self, file):
        return (self.blobs / file.blob).open("rb")

    def open_result(self, job_id):
        return (self.blobs / job_id).open("rb"), self.kinds[job_id]

    def progress(self, done, total, unit):
        self.steps.append((done, total, unit))

    def declare_vectors(self, vectors):
        pass

    def declare_code(self, filename, text):
        self.code[filename] = Code(path=filename, name=filename, text=text)
