"""Finds, fixes and guards kernel launches that would run on the wrong GPU."""

__version__ = "0.1.0"
__all__ = ["_fp8_triton_device_context", "device_context", "guarded"]

# The linter imports this package too, so torch is loaded only when a guard is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from devguard.runtime import _fp8_triton_device_context, device_context, guarded
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from devguard import runtime

        globals()[name] = getattr(runtime, name)
        return globals()[name]
