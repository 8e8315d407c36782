import sys


def main() -> None:
    try:
        from pinfer_tune.cli.main import main as run_command

        run_command()
    except KeyboardInterrupt:  # during the imports
        sys.exit(130)


if __name__ == "__main__":
    main()
