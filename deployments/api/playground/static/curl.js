// A request as a command for a POSIX shell.

/**
 * The body is a here-document, because one picture can be longer than an argument may be. With its delimiter quoted
 * the shell expands nothing in it, and no line of JSON can equal the delimiter.
 */
export function curlCommand(url, body, needsKey) {
  const options = [
    `curl -sSN '${url.href.replaceAll("'", "%27")}'`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    "--data-binary @- <<'JSON'",
  ];
  // JSON leaves these control characters as they are, and a terminal would act on them.
  const json = JSON.stringify(body, null, 2).replace(/[\x7f-\x9f]/g, (c) => `\\u00${c.charCodeAt(0).toString(16)}`);
  return `${options.join(" \\\n  ")}\n${json}\nJSON\n`;
}
