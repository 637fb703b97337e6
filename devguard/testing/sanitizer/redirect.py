"""Lets a test believe that its device is current, while the library sees that it is not."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

from devguard.testing import calls, frames, hooks, scopes
from devguard.testing.sanitizer.callers import Given, is_import, was_given
from devguard.testing.sanitizer.recorder import Recorder
from devguard.testing.standin import functions

_ANY_GPU = torch.device("cuda")
_no_function_modes = hooks.NO_FUNCTION_MODES.value


class Redirect(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def install(self, patches: hooks.Patches) -> None:
        driver = triton.runtime.driver.active
        questions = (
            (torch.cuda, "current_device", int),
            (torch.accelerator, "current_device_index", int),
            (driver, "get_current_device", int),
            (driver, "get_active_torch_device", lambda index: torch.device("cuda", index)),
        )
        for owner, name, answer in questions:
            patches.set(owner, name, self._asking(getattr(owner, name), answer))
        for owner, name in (
            (torch.cuda, "set_device"),
            (torch.accelerator, "set_device_index"),
            (driver, "set_current_device"),
        ):
            patches.set(owner, name, self._selecting(getattr(owner, name)))
        for context in (torch.cuda.device, hooks.DEFAULT_DEVICE_MODE.value):
            patches.set(context, "__init__", self._naming(context.__init__))
        patches.wrap(hooks.RESTORE_STORAGE, self._restore)
        patches.wrap(hooks.THREAD_MAIN, self._start_thread)
        patches.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if calls.is_about_layout(func, types):
            with _no_function_modes():  # the stand-ins need not hear of it either
                return func(*args, **kwargs) if kwargs else func(*args)
        if not calls.may_ask_for_a_device(func, kwargs) or calls.only_names_a_device(func):
            if calls.is_for_a_subclass(types):
                return NotImplemented
            return functions.pass_on(func, types, args, kwargs or {})
        func, args, kwargs = calls.with_device_keyword(func, args, kwargs)
        if kwargs.get("device") == _ANY_GPU and self._means_tests_gpu():
            kwargs["device"] = torch.device("cuda", self.recorder.tests_index)
        elif self._test_names_idle_gpu(kwargs.get("device")):
            self.recorder.stand_aside()
        return functions.pass_on(func, types, args, kwargs)

    def _is_on(self) -> bool:
        # A test that opens a block or a guard of its own places its tensors itself.
        return scopes.innermost() is self.recorder and not self.recorder.test_has_chosen()

    def _test_names_idle_gpu(self, device: torch.device | None) -> bool:
        is_idle = device and (device.type, device.index) == ("cuda", self.recorder.idle_index)
        return bool(is_idle and self._is_on() and self.recorder.test_code.library_frames() == [])

    def _means_tests_gpu(self) -> bool:
        """Whether "cuda" does here. In a library it is the current device, as in production."""
        library = self.recorder.test_code.library_frames() if self._is_on() else None
        if library is None or is_import(library):
            return False
        return self._acts_for_test() or was_given(library[-1], Given.ANY_GPU)

    def _acts_for_test(self) -> bool:
        """True of test code, and of a library call that has no tensor or device to follow."""
        library = self.recorder.test_code.library_frames() if self._is_on() else None
        if library is None:
            return False
        if not library or is_import(library) or library[-1] is self.recorder.own_tensors:
            return True
        if was_given(library[-1], Given.A_PLACE):
            return False
        self.recorder.own_tensors = library[-1]
        return True

    def _is_tests_call(self) -> bool:
        """Of the wrapper that calls this. torch, Triton and the guard must get the truth."""
        return frames.is_user_file(sys._getframe(2).f_code.co_filename) and self._acts_for_test()

    def _asking(self, original: Callable[[], Any], answer: Callable[[int], Any]) -> Any:
        def current_device() -> Any:
            return answer(self.recorder.tests_index) if self._is_tests_call() else original()

        return current_device

    def _selecting(self, original: Callable[[Any], None]) -> Any:
        def set_device(device: Any) -> None:
            index = device if isinstance(device, int) else torch.device(device).index
            if index in self.recorder.devices and self._is_tests_call():
                self.recorder.choose(index)
            else:
                original(device)

        return set_device

    def _naming(self, original: Callable[[Any, Any], None]) -> Any:
        def initialise(context: Any, device: Any) -> None:
            names_none = device is None or (type(device) is not int and str(device) == "cuda")
            # torch's own functions, such as `synchronize()`, pass on a `None` of their caller's.
            if names_none and self._means_tests_gpu():
                device = torch.device("cuda", self.recorder.tests_index)
            original(context, device)

        return initialise

    def _restore(self, original: Callable[[Any, str], Any], storage: Any, location: str) -> Any:
        """For `torch.load(map_location="cuda")`."""
        if location == "cuda" and self._means_tests_gpu():
            location = f"cuda:{self.recorder.tests_index}"
        return original(storage, location)

    def _start_thread(self, original: Callable[[Any], None], thread: Any) -> None:
        def run() -> None:
            del thread.run
            # A thread starts on cuda:0, where an unguarded launch would be right by luck.
            if scopes.innermost() is self.recorder and not self.recorder.is_two_gpu_test:
                with scopes.unjudged_thread():
                    hooks.SET_DEVICE(self.recorder.idle_index)
            with Redirect(self.recorder):
                body()

        # Only by then are the stand-ins' modes on, and this one must come before them.
        body, thread.run = thread.run, run
        original(thread)
