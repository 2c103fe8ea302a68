"""Other ways to write numbers and the words around them, turned into the usual ones."""

import re
import unicodedata

_CHARACTERS = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
    | dict.fromkeys(map(ord, "\u00a0\u2009\u202f\u3000"), " ")
    | str.maketrans({"−": "-", "⁄": "/", "。": ". ", "、": ", ", "℃": "°C", "℉": "°F", "￥": "¥"})
    | str.maketrans({"；": "; ", "！": "! ", "？": "? ", "～": "-", "\u200b": ""})
)
_HAN = "\u4e00-\u9fff"
_CHINESE_CUES = {
    "(?:最终|正确)?答案(?:应该|应当|应|就)?(?:是|为|选|:)+": "\nAnswer: ",
    "(?:故|应|所以|因此|我)选择?|答:": "\nAnswer: ",
    "不(?:可能|会|应该)?(?:是|等于|为|选)|并非": " not ",
    "或者|或是|还是|或": " or ",
    "因为|由于": " because ",
}
_CHINESE = {
    r"第 ?[\d一二三四五六七八九十]+ ?[个步题条行种次项]?": " ",
    r"百分之(\d+(?:\.\d+)?)": r" \1% ",
    r"(\d+)分之(\d+)": r" \2/\1 ",
    r"(?:负|零下) ?(?=\d)": " -",
    r"(?<=\d) ?(?:到|至(?![少多])) ?(?=\d)": " to ",
    r"(?<=\d)\S?以上|(?<=\d)多": " or more ",
    r"(?<=\d)\S?以[下内]": " or less ",
    "至少|不少于|不低于|大于|超过|多于": " at least ",
    "至多|最多|不超过|小于|少于|不到": " at most ",
    "最少|最小": " least ",
    "最大": " most ",
    "和|与|及": " and ",
    "选项": " option ",
    "是|为|等于": " is ",
    "错误|不对|不正确": " is wrong ",
    "正确": " is correct ",
}
_CHINESE_UNITS = {
    "万": "×10^4", "亿": "×10^8", "小时": " hours", "分钟": " minutes", "秒": " seconds",
    "天": " days", "千米": " km", "公里": " km", "厘米": " cm", "毫米": " mm", "米": " meters",
    "千克": " kg", "公斤": " kg", "克": " grams", "吨": " tons", "升": " liters", "元": " yuan",
}  # fmt: skip
_CHINESE_DIGITS = dict(zip("零一二三四五六七八九两", [*range(10), 2], strict=True))
_CHINESE_POWERS = {"十": 10, "百": 100, "千": 1000}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 20 + 10 * n for n, word in enumerate(_TENS.split())
}
_NUMBER_WORD = rf"(?:{'|'.join(_WORDS)}|hundred|thousand|million|half|thirds?|quarters?|point)\b"
_SPELT = re.compile(rf"(?i)\b{_NUMBER_WORD}(?:[ -]{_NUMBER_WORD}){{0,9}}")
_SIGN_WORD = re.compile(
    r"(?i)(?:\bnegative|(?:^|(?<=[=:>(*])|\b(?:is|are|was|be|to|of|at|equals|gives|get|makes"
    r"|now|about|exactly|with|leaves|leaving|becomes|reaches)\b|'s)"
    r"(?P<space>\s*)minus) (?=[$€£]?\.?\d|\\[dt]?frac)"
)
_IN_WORDS = {
    r"(?<=\d) and (?:a|one)[ -]half\b": " 1/2",
    r"(?<=\d) and (?:a|one)[ -]quarter\b": " 1/4",
    r"(?<=\d) and (?:a|one)[ -]third\b": " 1/3",
    r"(?<![/\d.])(\d+) and (?=\d/\d\b)": r"\1 ",
    r"\b(\d[\d.]*(?: degrees| ?°[CF]?)?) below zero": r"-\1",
}


def half_width(text: str) -> str:
    text = re.sub(r"(?<=\d)，(?=\d{3}(?!\d))", ",", text).replace("，", ", ")
    return text.translate(_CHARACTERS)


def with_english_cues(text: str) -> str:
    """Half-width characters, and English for the Chinese words that mark or deny an answer."""
    if text.isascii():
        return text
    text = half_width(text)
    for words, english in _CHINESE_CUES.items():
        text = re.sub(words, english, text)
    return text


def usual(text: str) -> str:
    if not text.isascii():
        text = with_english_cues(text)
        text = re.sub(r"[¼-¾⅐-⅞]", lambda m: " " + _compatible(m[0]), text)
        text = re.sub(r"[⁰¹²³⁴-⁹⁻ⁿ]+", lambda m: _power(_compatible(m[0])), text)
        text = re.sub(r"(?<![^\s(=])–(?=\d)", "-", text)
        text = re.sub(r"(?<=\d)  +(?=\d+/)|(?<=-) (?=\d+/)", lambda m: m[0][1:2], text)
        text = _from_chinese(text) if re.search(f"[{_HAN}]", text) else text
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\,(?=\d{3}\b))(?=\d)", ",", text)
    lowered = text.lower()
    if "minus" in lowered or "negative" in lowered:
        text = _SIGN_WORD.sub(lambda m: m[0][: max(0, m.end("space") - m.start())] + "-", text)
    for words, digits in _IN_WORDS.items() if " and " in text or "below" in text else ():
        text = re.sub(words, digits, text)
    return text


def in_digits(text: str) -> str:
    """Where the text's only number is a whole one under 100 in words, such as `forty-two`."""
    if len(found := [*_SPELT.finditer(text)]) != 1 or re.search(r"\d", text):
        return text
    values = [_WORDS.get(word, -1) for word in re.split("[ -]", found[0][0].lower())]
    is_compound = len(values) == 2 and values[0] >= 20 and 0 < values[1] < 10
    # "One" is also a pronoun.
    is_clear = values != [1] or text.strip("*. ").lower() == "one"
    if not (is_clear and (is_compound or (len(values) == 1 and values[0] >= 0))):
        return text
    return usual(f"{text[: found[0].start()]}{sum(values)}{text[found[0].end() :]}")


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_CHARACTERS)


def _power(exponent: str) -> str:
    return f"^{exponent}" if len(exponent) == 1 else f"^{{{exponent}}}"


def _from_chinese(text: str) -> str:
    digits = "".join(_CHINESE_DIGITS)
    numeral = rf"(?<=Answer: ) *([{digits}十][{digits}十百千]{{0,11}}+)"
    text = re.sub(rf"{numeral}(?![{_HAN}]{{2}}|[万亿分点])", lambda m: _chinese_number(m[1]), text)
    units = "|".join(_CHINESE_UNITS)
    text = re.sub(rf"(?<=\d) ?({units})", lambda m: _CHINESE_UNITS[m[1]] + " ", text)
    for words, english in _CHINESE.items():
        text = re.sub(words, english, text)
    return re.sub(" +", " ", re.sub(f"[{_HAN}]+", r" \g<0> ", text))


def _chinese_number(numeral: str) -> str:
    total, digit = 0, 0
    for sign in numeral:
        if sign in _CHINESE_POWERS:
            total, digit = total + (digit or 1) * _CHINESE_POWERS[sign], 0
        else:
            digit = 10 * digit + _CHINESE_DIGITS[sign]
    return str(total + digit)
