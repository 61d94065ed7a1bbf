"""A bucket in memory, in place of botocore's client. A command on it takes milliseconds."""

# ruff: noqa: N803

import hashlib
import io
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

from botocore.exceptions import ClientError, ConnectionClosedError

from tests.support import RECORD


def refusal(status, code):
    return ClientError(
        {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, ""
    )


def broken():
    return ConnectionClosedError(endpoint_url="")


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _bytes(body):
    return body if isinstance(body, bytes) else b"".join(map(bytes, iter(body.read, b"")))


class Memory:
    """It stands for a `Connection`. Each request is made by `meddle`, which a test may set."""

    url, endpoint, is_obs, sends_checksums, attempts = "s3://runs", "memory", False, False, 10
    pool = ThreadPoolExecutor(4)

    def __init__(self):
        self.objects, self.uploads, self.has_answered = {}, {}, False
        self.takes_conditions = self.obeys_conditions = True
        self.client, self._turn = _Client(self), threading.Lock()
        self.behave()

    def behave(self):
        self.meddle = lambda operation, arguments, carry_out: carry_out()

    def without_secrets(self, text):
        return text

    def snapshot(self, prefix):
        """Like that of a folder."""
        keys = (key for key in self.objects if key.startswith(f"{prefix}/") and RECORD not in key)
        return {key.removeprefix(f"{prefix}/"): self.objects[key][0] for key in keys}

    def carry_out(self, operation, arguments):
        with self._turn:
            return getattr(self, f"_{operation}")(**arguments)

    def _list_objects_v2(self, Prefix, Delimiter="", **_):
        keys = sorted(key for key in self.objects if key.startswith(Prefix))
        deep = {key for key in keys if Delimiter and "/" in key[len(Prefix) :]}
        folders = {key[: key.index("/", len(Prefix)) + 1] for key in deep}
        found = ((key, self.objects[key][0]) for key in keys if key not in deep)
        return {
            "IsTruncated": False,
            "Contents": [{"Key": key, "Size": len(x), "ETag": _tag(x)} for key, x in found],
            "CommonPrefixes": [{"Prefix": folder} for folder in folders],
        }

    def _head_object(self, Key):
        if Key not in self.objects:
            raise refusal(404, "NoSuchKey")
        data, metadata = self.objects[Key]
        return {"ContentLength": len(data), "ETag": _tag(data), "Metadata": metadata}

    def _get_object(self, Key, Range=None, **_):
        head, data = self._head_object(Key), self.objects[Key][0]
        if Range:
            first, last = map(int, Range.removeprefix("bytes=").split("-"))
            head["ContentRange"], data = f"bytes {first}-{last}/{len(data)}", data[first : last + 1]
        return {**head, "Body": io.BytesIO(data)}

    def _put_object(self, Key, Body, IfMatch=None, IfNoneMatch=None, Metadata=None):
        if self.obeys_conditions and IfNoneMatch and Key in self.objects:
            raise refusal(412, "PreconditionFailed")
        if self.obeys_conditions and IfMatch and IfMatch != self._head_object(Key)["ETag"]:
            raise refusal(412, "PreconditionFailed")
        self.objects[Key] = Body, Metadata or {}
        return {"ETag": _tag(Body)}

    def _delete_object(self, Key):
        self.objects.pop(Key, None)
        return {}

    def _create_multipart_upload(self, Key, Metadata):
        self.uploads[name := uuid.uuid4().hex] = Key, Metadata, {}
        return {"UploadId": name}

    def _list_multipart_uploads(self, Prefix):
        found = ((name, key) for name, (key, *_) in self.uploads.items() if key.startswith(Prefix))
        return {"Uploads": [{"UploadId": name, "Key": key} for name, key in found]}

    def _upload_part(self, UploadId, PartNumber, Body, **_):
        self._parts(UploadId)[PartNumber] = Body
        return {"ETag": _tag(Body)}

    def _list_parts(self, UploadId, **_):
        return {"Parts": list(self._parts(UploadId))}

    def _abort_multipart_upload(self, UploadId, **_):
        self._parts(UploadId)
        del self.uploads[UploadId]
        return {}

    def _complete_multipart_upload(self, Key, UploadId, MultipartUpload):
        parts = self._parts(UploadId)
        data = b"".join(parts[part["PartNumber"]] for part in MultipartUpload["Parts"])
        return self._put_object(Key, data, Metadata=self.uploads.pop(UploadId)[1])

    def _parts(self, upload):
        if upload not in self.uploads:
            raise refusal(404, "NoSuchUpload")
        return self.uploads[upload][2]


class _Client:
    def __init__(self, memory):
        self._memory = memory

    def __getattr__(self, operation):
        def request(Bucket, **arguments):
            if "Body" in arguments:
                arguments["Body"] = _bytes(arguments["Body"])
            memory = self._memory
            return memory.meddle(
                operation, arguments, lambda: memory.carry_out(operation, arguments)
            )

        return request
