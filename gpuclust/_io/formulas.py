"""Find the formulas of an .xlsx sheet that have no calculated result. calamine reads only results."""

import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol

# The end of a formula whose result is absent or 0. A workbook without one needs no parsing here.
CANDIDATE_PATTERN = re.compile(rb"</f>(<v ?/>|<v>0?</v>|</c>)")


def find_uncalculated_formulas(path: Path, sheet_name: str) -> dict[tuple[int, int], str]:
    """Return the text of each such formula, by (row, column) counting from 0.

    A library that cannot calculate stores no result, as openpyxl does, or 0, as XlsxWriter does. It also sets
    fullCalcOnLoad. With that flag, 0 is a placeholder unless a formula in its column has another result.
    """
    absent, zeros, calculated_columns = {}, {}, set()
    with zipfile.ZipFile(path) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        has_flag = any(item.get("fullCalcOnLoad") in ("1", "true") for item in workbook.iterfind("{*}calcPr"))
        with archive.open(_find_sheet_member(archive, workbook, sheet_name)) as file:
            for _, row in ElementTree.iterparse(file):
                if not row.tag.endswith("}row"):
                    continue
                for cell in row.iterfind("*[@r][{*}f]"):
                    position, text = xl_cell_to_rowcol(cell.attrib["r"]), f"={cell.findtext('{*}f')}"
                    result = cell.findtext("{*}v")
                    if result == "0" and has_flag:
                        zeros[position] = text
                    elif result or cell.get("t") in ("str", "inlineStr"):  # the result may be empty text
                        calculated_columns.add(position[1])
                    else:
                        absent[position] = text
                row.clear()
    return absent | {
        position: text for position, text in zeros.items() if position[1] not in calculated_columns
    }


def _find_sheet_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheet = next(item for item in workbook.iterfind("{*}sheets/*") if item.get("name") == sheet_name)
    identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == identifier)
    return target[1:] if target.startswith("/") else f"xl/{target}"
