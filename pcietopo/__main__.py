from pcietopo.cli import main

main(prog_name="pcietopo")
