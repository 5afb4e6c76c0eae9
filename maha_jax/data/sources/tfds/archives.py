"""Reading the members of a tar or zip archive without extracting them."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from maha_jax.base.errors import InputError
from maha_jax.base.files import check_member_path

MAX_ARCHIVE_BYTES = 2**30  # compressed or expanded; the largest archive in the catalogue has 625 MB


def iterate_archive_members(
    file: IO[bytes], archive_name: str, max_bytes: int | None = None
) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """Iterate over the regular files of an archive. A member's path and size are checked before it is expanded.

    Args:
        file: The open archive.
        archive_name: Its name. The format is zip if this ends with ".zip", and tar otherwise.
        max_bytes: The limit of the total expanded size, by default `MAX_ARCHIVE_BYTES`.

    Yields:
        (member path, open member file). The file is valid until the next iteration.

    Raises:
        InputError: If a member's path is unsafe, or the total expanded size exceeds the limit.
    """
    max_bytes = max_bytes or MAX_ARCHIVE_BYTES
    expanded_bytes = 0

    def check_member(member_name: str, member_bytes: int, link_target: str = "") -> None:
        nonlocal expanded_bytes
        check_member_path(member_name, archive_name)
        check_member_path(link_target, archive_name)
        expanded_bytes += member_bytes
        if expanded_bytes > max_bytes:
            raise InputError(
                f"{archive_name} expands past the limit of {max_bytes / 2**30:g} GiB. Get it again from its source."
            )

    if archive_name.endswith(".zip"):
        with zipfile.ZipFile(file) as zip_archive:
            for zip_member in zip_archive.infolist():
                check_member(zip_member.filename, zip_member.file_size)
                if not zip_member.is_dir():
                    with zip_archive.open(zip_member) as zip_member_file:
                        yield PurePosixPath(zip_member.filename), zip_member_file
        return
    with tarfile.open(fileobj=file, mode="r|*") as tar_archive:
        for tar_member in tar_archive:
            check_member(tar_member.name, tar_member.size, tar_member.linkname)
            tar_member_file = tar_archive.extractfile(tar_member) if tar_member.isfile() else None
            if tar_member_file is not None:
                yield PurePosixPath(tar_member.name), tar_member_file
