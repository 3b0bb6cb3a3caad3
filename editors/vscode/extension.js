// Starts `tilery lsp` for .tile files and for YAML, in which the server picks out the specs.

const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = (context) => {
  const [command, ...args] = vscode.workspace.getConfiguration("tilery").get("command");
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.{tile,yaml,yml,tuned.json}");
  context.subscriptions.push(fileEvents);
  // Not every scheme: an old revision in a diff would pass for the file itself.
  const documentSelector = ["tile", "yaml"].flatMap((language) =>
    ["file", "untitled"].map((scheme) => ({ language, scheme })),
  );
  const options = { documentSelector, synchronize: { fileEvents } };
  client = new LanguageClient("tilery", "Tilery", { command, args }, options);
  client.start().catch(() => {
    const hint = "Install tilery[lsp], and give its path in the setting tilery.command.";
    vscode.window.showErrorMessage(`Cannot start ${command} ${args.join(" ")}. ${hint}`);
  });
};

exports.deactivate = () => client?.stop();
