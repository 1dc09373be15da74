"""The command that says what fails next."""

from fabwatch.cli.client import Client
from fabwatch.cli.options import CsvFile, Json, TokenFile, Url
from fabwatch.cli.terminal import check_csv_path, print_json, save_csv, show, working
from fabwatch.model.risk import RiskJson
from fabwatch.report.risk import risk_lines
from fabwatch.report.spreadsheet import risk_csv


def risk(
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    csv: CsvFile = None,
) -> None:
    """What fails next? List the links to see to in the next maintenance window.

    Example: fabwatch risk --csv window.csv
    """
    check_csv_path(csv, None, as_json)
    with working("Asking the daemon"):
        answer: RiskJson = Client(url, token_file=token_file).whole("links", route="risk")
    if csv:
        save_csv(csv, risk_csv(answer))
    if as_json:
        print_json(answer)
    elif not csv:
        show(risk_lines(answer))
