from ge import _state
from ge.error import GeError
from ge_builder.executor.cpu import CpuJob

_DEVICE_OPTIONS = ("ge.exec.deviceId", "ge.exec.rankTableFile", "ge.exec.rankId")


class GeApi:
    @classmethod
    def ge_initialize(cls, config):
        if not isinstance(config, dict) or not config:
            raise TypeError("config must be a dict that is not empty")
        for text in (*config, *config.values()):
            text.encode()
        _state.calls.append(("ge_initialize", config))
        if "ge_initialize" in _state.statuses:
            return _state.statuses["ge_initialize"]
        if config.get("ge.exec.deviceId") == "99":
            raise GeError("GEInitialize failed; E10001: no device 99", api_name="GEInitialize")
        _state.options = config
        _state.job = CpuJob({key: config[key] for key in _DEVICE_OPTIONS if key in config})
        return 0

    @classmethod
    def ge_finalize(cls):
        _state.calls.append(("ge_finalize",))
        job, _state.job = _state.job, None
        if job is not None:
            job.close()
        return _state.statuses.get("ge_finalize", 0)
