"""`python -m tests.local_model [COMMAND ...]`: install the model, and serve it while COMMAND runs.

COMMAND receives the model and its URL in the environment variables MODEL and BASE_URL.
"""

import os
import signal
import subprocess
import sys

from tests.local_model import install_local_model, serve_local_model


def main(command):
    install_local_model()
    if not command:
        return 0
    with serve_local_model() as model:
        model_env = {"MODEL": f"llamacpp:{model.name}", "BASE_URL": model.base_url}
        return subprocess.call(command, env=os.environ | model_env)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
