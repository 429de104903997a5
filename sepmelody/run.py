"""``python -m sepmelody.run``: sweeps and training, through Hydra."""

import hydra

from sepmelody.runtime.device import tune_process
from sepmelody.sweeps.configs import get_config_directory, register_configs
from sepmelody.sweeps.sweep import run_job


def main() -> None:
    register_configs()
    hydra.main(str(get_config_directory()), "config", version_base="1.3")(run_job)()


if __name__ == "__main__":
    tune_process()
    main()
