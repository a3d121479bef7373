// Finds the code in a reply. The rest of Markdown is left as the model wrote it.

// Fences may be indented or follow a list's marker, as models write them in numbered steps.
const OPENING_FENCE = /^([ \t]*(?:(?:[-*+]|\d+[.)])[ \t]+)?)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const CLOSING_FENCE = /^([ \t]*)(`{3,}|~{3,})\s*$/;
const CODE_SPAN = /(?<![`\\])(`{1,3})(?!`)(.+?)(?<!`)\1(?!`)/;

/** Splits `text` into { kind: "text" | "span" | "block", text, language } pieces, in order. */
export function splitCode(text) {
  const pieces = [];
  let lines = [];
  let open = null; // the fence of the block that `lines` are in

  function endPiece() {
    const text = lines.join("\n");
    if (open) pieces.push({ kind: "block", text, language: open.language });
    else pieces.push(...splitSpans(text.replace(/^\n+/, "").trimEnd()));
    lines = [];
  }

  for (const line of text.split(/\r?\n/)) {
    const [, margin, fence, language] = line.match(open ? CLOSING_FENCE : OPENING_FENCE) ?? [];
    if (!open && fence) {
      lines.push(margin);
      endPiece();
      open = { fence, language, indent: margin.length };
    } else if (fence?.startsWith(open.fence) && margin.length < open.indent + 4) {
      endPiece();
      open = null;
    } else {
      lines.push(open ? line.slice(Math.min(open.indent, line.search(/[^ \t]|$/))) : line);
    }
  }
  endPiece(); // a block that is still streaming, or was cut off, runs to the end
  return pieces;
}

function splitSpans(prose) {
  const kinds = ["text", null, "span"]; // split() also yields the backticks that it matched
  return prose
    .split(CODE_SPAN)
    .map((text, index) => ({ kind: kinds[index % 3], text }))
    .filter(({ kind, text }) => kind && text);
}
