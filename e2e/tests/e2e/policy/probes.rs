//! The matrix itself: it notices what would pass for a drop or a connection, and shows where.

use anyhow::{Context, Result};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected, Late, Leaked};
use seine_e2e::matrix::Port::{Ping, Sctp, Tcp, Udp};
use seine_e2e::{Grid, Suite};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        the_matrix_notices_a_silent_arrival_and_a_second_syn,
    );
}

fn the_matrix_notices_a_silent_arrival_and_a_second_syn(grid: &Grid) -> Result<()> {
    let (mute, slow) = (grid.pod("x/b"), grid.pod("z/a"));
    mute.run(
        "nft add table inet fault ; \
         add chain inet fault out { type filter hook output priority 0 ; } ; \
         add rule inet fault out th sport 80 drop",
    )?;
    let mut matrix = grid.matrix_on(&[Tcp(80), Udp(80), Ping]);
    matrix.becomes(|path| match path.to("x/b") && path.port != Ping {
        true => Leaked,
        false => Connected,
    })?;

    let mistaken = grid.matrix().is(|path| Outcome::dropped_if(path.to("x/b")));
    let report = mistaken.err().context("it passed for a drop")?.to_string();
    let row = "y/a           .   X       .   .   .   |  y/a           .   !       .   .   . \n";
    assert!(report.contains(row), "{report}");
    mute.run("nft delete table inet fault")?;

    slow.run(
        "nft add table inet fault ; \
         add set inet fault seen { type inet_service ; flags dynamic ; } ; \
         add chain inet fault in { type filter hook input priority 0 ; } ; \
         add rule inet fault in tcp dport 80 tcp sport != @seen add @seen { tcp sport } drop",
    )?;
    matrix.ports = vec![Tcp(80), Sctp(80)];
    matrix.sources.truncate(1);
    matrix.first_source_port = Some(7000);
    matrix.is(|path| match path.to("z/a") && path.port == Tcp(80) {
        true => Late,
        false => Connected,
    })?;
    slow.run("nft delete table inet fault").map(drop)
}
