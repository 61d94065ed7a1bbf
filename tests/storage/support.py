"""A bucket as another program sees it, and a run that takes few requests."""

import botocore.session

from benchmarks.llama import Llama
from tests.support import RECORD

KEY, SECRET, TOKEN = "the-key-id", "the-secret-key", "the-session-token"
SMALL = Llama(1, 2, layers=1, hidden=8, ffn=8, vocabulary=8)


def client_for(endpoint):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, **keys
    )


class Bucket:
    def __init__(self, client, name):
        self.client, self.name, self.url = client, name, f"s3://{name}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def keys(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for item in listed.get("Contents", ())]

    def snapshot(self, prefix):
        """Like that of a folder."""
        keys = (key for key in self.keys(f"{prefix}/") if RECORD not in key)
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in keys}

    def uploads(self, prefix=""):
        listed = self.client.list_multipart_uploads(Bucket=self.name, Prefix=prefix)
        return [upload["UploadId"] for upload in listed.get("Uploads", ())]
