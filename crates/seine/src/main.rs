//! The `seine` command.

mod cleanup;
mod daemons;
mod logging;
mod operator;
mod ovs;
mod privileges;

use std::path::Path;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

const EXIT_CODES: &str = "Exit status: 0 if all is well; 1 if the answer is bad news, such as a denied \
    connection or a failed check; 2 for a wrong command line; 3 if there is no whole answer.";

#[derive(Parser)]
#[command(name = "seine", version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: operator::Globals,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Operator(operator::Command),
    /// Print a script that completes these commands in a shell
    Completion { shell: Shell },
    /// Remove all that Seine put on this Node, once its agent has stopped
    Cleanup(cleanup::Args),
    /// Run the Node agent, as the DaemonSet does
    Agent(daemons::AgentArgs),
    /// Run a controller, as the Deployment does
    Controller(daemons::ControllerArgs),
    /// Run or check Open vSwitch, as its DaemonSet does
    #[command(subcommand)]
    Ovs(ovs::Command),
}

fn command() -> clap::Command {
    let program = std::env::args_os().next().unwrap_or_default();
    match Path::new(&program).ends_with("kubectl-seine") {
        true => Cli::command().bin_name("kubectl seine"),
        false => Cli::command(),
    }
}

fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&command().get_matches());
    let Cli { command, globals } = cli.unwrap_or_else(|error| error.exit());
    let result = match command {
        Command::Operator(command) => return operator::run(command, globals),
        // Or `seine cleanup --node node2` would clean the machine that it is typed on.
        _ if globals.names_a_cluster() => {
            let message =
                "this command acts on the machine that it runs on, and takes no cluster or Node";
            Cli::command()
                .error(ErrorKind::ArgumentConflict, message)
                .exit()
        }
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "seine", &mut script);
            operator::print(&String::from_utf8_lossy(&script))
        }
        Command::Cleanup(args) => cleanup::run(args),
        Command::Agent(args) => daemons::agent(args),
        Command::Controller(args) => daemons::controller(args),
        Command::Ovs(command) => ovs::run(command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("seine: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn the_reference_has_every_command_and_flag() {
        fn check(command: &clap::Command, path: &str, reference: &str) {
            let flags = command.get_arguments().filter(|it| !it.is_hide_set());
            for flag in flags.filter_map(clap::Arg::get_long) {
                assert!(reference.contains(&format!("--{flag}")), "{path} --{flag}");
            }
            for child in command.get_subcommands().filter(|it| !it.is_hide_set()) {
                let name = format!("{path} {}", child.get_name());
                let listed = reference.contains(name.trim_start_matches("seine "));
                assert!(listed, "{name}");
                if !["agent", "controller", "ovs"].contains(&child.get_name()) {
                    check(child, &name, reference);
                }
            }
        }
        check(
            &Cli::command(),
            "seine",
            include_str!("../../../docs/cli.md"),
        );
    }
}
