"""A stand-in for `os` under the local storage, which tests use to watch, fail and delay it."""

import contextlib
import errno
import os
import shutil
import stat
import time
from pathlib import Path

from weft_orbax.core.store.layout import GRACE
from weft_orbax.storage import local

CHANGES = {"create", "writev", "fsync", "replace", "rename", "link", "unlink", "makedirs", "rmdir"}
OPERATIONS = CHANGES | {"open", "preadv", "scandir", "stat"}


def failure(code):
    return OSError(code, os.strerror(code))


class Disk:
    """Calls `before` and `after` with the name and arguments of each storage operation.

    It stamps files from a clock of its own, lists them in order, and doesn't really sync.
    """

    def __init__(self, links=True):
        self.links = links
        self.now = time.time()
        self.before = self.after = lambda operation, *args: None

    @contextlib.contextmanager
    def mounted(self):
        local.os = self
        try:
            yield self
        finally:
            local.os = os

    @contextlib.contextmanager
    def hooked(self, before=None, after=None):
        usual = self.before, self.after
        self.before, self.after = before or self.before, after or self.after
        try:
            yield
        finally:
            self.before, self.after = usual

    def outwait_grace(self):
        self.now += 1.5 * GRACE

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in OPERATIONS:
            return real
        return lambda *args, **keywords: self._call(name, real, *args, **keywords)

    def _call(self, operation, action, *args, **keywords):
        self.before(operation, *args)
        result = action(*args, **keywords)
        try:
            self.after(operation, *args)
        except OSError:
            if operation in ("open", "create"):
                os.close(result)
            raise
        return result

    def _touch(self, fd):
        self.now += 0.001
        os.utime(fd, (self.now, self.now))
        return fd

    def open(self, path, flags, mode=0o777):
        if flags & os.O_CREAT:
            return self._call("create", lambda _: self._touch(os.open(path, flags, mode)), path)
        return self._call("open", lambda _: os.open(path, flags), path)

    def writev(self, fd, chunks):
        done = self._call("writev", os.writev, fd, chunks)
        self._touch(fd)
        return done

    def fsync(self, fd):
        self._call("fsync", lambda _: None, fd)

    def link(self, source, name):
        def action(*_):
            if not self.links:
                raise failure(errno.EPERM)
            os.link(source, name)

        self._call("link", action, source, name)

    def scandir(self, path):
        entries = self._call("scandir", lambda _: list(os.scandir(path)), path)
        return contextlib.nullcontext(sorted(entries, key=lambda entry: entry.name))


class Platter:
    """Follows, as a Disk's `after` hook, what under `top` would survive a power cut."""

    def __init__(self, top):
        self._top = Path(top)
        self._nodes = {}
        self._synced = {}
        self._sync(top)

    def _node(self, path):
        key = os.path.realpath(path) if os.path.isdir(path) else os.stat(path).st_ino
        return self._nodes.setdefault(key, object())

    def _entries(self, path):
        return {entry.name: (self._node(entry), entry.is_dir()) for entry in os.scandir(path)}

    def _sync(self, path):
        status = os.stat(path)
        self._synced[self._node(path)] = (
            self._entries(path)
            if stat.S_ISDIR(status.st_mode)
            else (Path(path).read_bytes(), status.st_mtime_ns)
        )

    def __call__(self, operation, *args):
        if operation == "create":
            self._nodes.pop(os.stat(args[0]).st_ino, None)  # Inode numbers are reused.
        if operation == "fsync":
            self._sync(f"/proc/self/fd/{args[0]}")

    def image(self, survives):
        """{path: (node, content)} after a cut. `survives()` rules on each unsynced name."""
        image = {}

        def visit(path, node):
            image[path] = node, None
            synced = self._synced.get(node, {})
            live = self._entries(path) if path.is_dir() else synced
            for name in sorted({*synced, *live}):
                entries = live if synced.get(name) == live.get(name) or survives() else synced
                if name in entries:
                    child, is_folder = entries[name]
                    if is_folder:
                        visit(path / name, child)
                    else:
                        image[path / name] = child, self._synced.get(child, (b"", 0))

        visit(self._top, self._node(self._top))
        return image

    def reboot(self, image):
        shutil.rmtree(self._top)
        first = {}
        for path, (node, content) in image.items():
            if content is None:
                path.mkdir()
            elif first.setdefault(node, path) != path:
                os.link(first[node], path)
            else:
                path.write_bytes(content[0])
                os.utime(path, ns=(content[1], content[1]))
