//! Your own `scopetree`, with one more plugin. Try `cargo run --example custom_binary -- demo`.

use scopetree_agent::{Catalogue, Program};
use scopetree_host::{Activation, NoArguments, PluginEntry, Tool};

fn main() -> std::process::ExitCode {
    // The closure's argument has the keys of the plugin's table in the config.
    let catalogue = Catalogue::new().plugin_with("oncall", |_: NoArguments| {
        Ok(PluginEntry::from_fn("oncall", async |plugin: Activation| {
            let answer = async |_, _: NoArguments| Ok("the storage team");
            Ok(plugin.tool(Tool::new("oncall", "Says who is on call.", answer))?)
        }))
    });
    Program::new(catalogue.enable("oncall")).main()
}
