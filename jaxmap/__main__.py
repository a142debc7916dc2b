from jaxmap.cli.main import run

run()
