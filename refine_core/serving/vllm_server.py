"""`vllm serve`, with its key on every route. vLLM itself asks for it under a few prefixes only."""

import logging
import os
import sys
from argparse import Namespace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from refine_core.errors import InputError
from refine_core.serving.keys import key_refusal
from refine_core.telemetry.messages import print_message

_PREFLIGHT_HEADERS = ("Origin", "Access-Control-Request-Method")


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = not _is_preflight(scope) and key_refusal(scope, _keys(scope["app"].state.args))
        await (refused or self._app)(scope, receive, send)


def _keys(arguments: Namespace) -> list[str]:
    """As vLLM chooses them."""
    return [key for key in arguments.api_key or [os.environ.get("VLLM_API_KEY")] if key]


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with one. vLLM's CORS layer answers it, so it reaches no route."""
    is_options = scope.get("method") == "OPTIONS"
    return is_options and all(name in Headers(scope=scope) for name in _PREFLIGHT_HEADERS)


def main() -> None:
    from vllm import envs
    from vllm.entrypoints.cli.main import main as vllm_main
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = make_arg_parser(FlexibleArgumentParser(prog="vllm serve")).parse_args(sys.argv[1:])
    if _keys(arguments) and (arguments.grpc or envs.VLLM_USE_RUST_FRONTEND):
        choice = "--grpc" if arguments.grpc else "VLLM_USE_RUST_FRONTEND"
        print_message(
            logging.ERROR,
            f"With {choice}, not every route would ask for the key. Remove one of the two.",
        )
        sys.exit(InputError.exit_code)
    middleware = f"--middleware={__spec__.name}.{RequireKey.__name__}"
    if arguments.dtype == "auto" and current_platform.is_cpu():
        # Its own first choice. For a reward model it would take float16, which fails there.
        sys.argv.append(f"--dtype={str(current_platform.supported_dtypes[0]).split('.')[-1]}")
    sys.argv = ["vllm", "serve", *sys.argv[1:], middleware]
    vllm_main()


if __name__ == "__main__":
    main()
