"""Excel workbooks."""

import csv
import io

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedlightning.errors import UserError
from fedlightning.tables.names import listed


def workbook_as_csv(content: bytes, file: str) -> tuple[str, tuple[str, ...]]:
    """The largest visible sheet as CSV text, and a warning if others hold cells too."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
    except CalamineError as error:
        raise UserError(f"{file} cannot be read as a workbook ({error}). Check that it is whole.") from error
    sheets = sorted((sheet for sheet in sheets if sheet.height), key=lambda sheet: -sheet.height * sheet.width)
    if not sheets:
        return "", ()
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sheets[0].iter_rows())
    if len(sheets) == 1:
        return text.getvalue(), ()
    others = listed(sheet.name for sheet in sheets[1:])
    warning = f"{file}: read the largest sheet, {sheets[0].name!r}. To read {others}, save each as a file of its own"
    return text.getvalue(), (warning,)
