"""A fake gcsfs that stores objects in $FAKE_BUCKET_DIRECTORY. Python imports it when this directory is on its path.

Like a real bucket, it has no directories and cannot append, and an object becomes visible only when it is closed.
"""

import contextlib
import io
import os
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec


def get_storage_directory():
    return Path(os.environ["FAKE_BUCKET_DIRECTORY"])


class UploadBuffer(io.BytesIO):
    """Writes its content to `target_path` atomically when it is closed."""

    def __init__(self, target_path):
        super().__init__()
        self.target_path = target_path

    def close(self):
        if not self.closed:
            temporary_path = self.target_path.with_name(f".{uuid.uuid4().hex}")
            temporary_path.write_bytes(self.getvalue())
            temporary_path.replace(self.target_path)
        super().close()


class FakeBucketFileSystem(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")

    @classmethod
    def get_backing_path(cls, path):
        """Return the local file that stores the object at `path`."""
        return get_storage_directory() / quote(cls._strip_protocol(str(path)), safe="")

    def _list_keys(self, directory):
        keys = (unquote(path.name) for path in get_storage_directory().iterdir())
        return [key for key in keys if key.startswith(f"{directory}/")]

    def info(self, path, **options):
        path = self._strip_protocol(path)
        backing_path = self.get_backing_path(path)
        if backing_path.is_file():
            status = backing_path.stat()
            return {"name": path, "type": "file", "size": status.st_size, "mtime": status.st_mtime}
        if self._list_keys(path):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **options):
        path = self.info(path)["name"]
        child_depth = len(path.split("/")) + 1
        children = {"/".join(key.split("/")[:child_depth]) for key in self._list_keys(path)}
        names = sorted(children) or [path]  # a file lists as itself
        return [self.info(name) for name in names] if detail else names

    def _open(self, path, mode="rb", **options):
        backing_path = self.get_backing_path(path)
        if mode == "rb":
            return io.BytesIO(backing_path.read_bytes())
        assert mode == "wb", f"a bucket does not support mode {mode!r}"
        return UploadBuffer(backing_path)

    def cp_file(self, source, target, **options):
        if self.isfile(source):
            self.pipe_file(target, self.cat_file(source))

    def _rm(self, path):
        if self.info(path)["type"] == "file":
            self.get_backing_path(path).unlink()

    def rm(self, path, recursive=False, maxdepth=None):
        """As in gcsfs, `rm` and `mv` treat [, * and ? in `path` as a glob, and `rm_file` does not."""
        for key in self.expand_path(path, recursive, maxdepth):
            with contextlib.suppress(FileNotFoundError) if recursive else contextlib.nullcontext():
                self._rm(key)


for protocol in FakeBucketFileSystem.protocol:
    fsspec.register_implementation(protocol, FakeBucketFileSystem, clobber=True)
