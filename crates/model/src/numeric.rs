//! Addresses as numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Family;

pub fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// Of as many of the lowest bits as the family has.
pub fn address(family: Family, bits: u128) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(bits as u32).into(),
        Family::V6 => Ipv6Addr::from_bits(bits).into(),
    }
}

/// `None` at the end of its family.
pub fn after(this: IpAddr) -> Option<IpAddr> {
    let next = address(Family::of(this), bits(this).wrapping_add(1));
    (next > this).then_some(next)
}

/// `None` at the start of its family.
pub fn before(this: IpAddr) -> Option<IpAddr> {
    Some(address(Family::of(this), bits(this).checked_sub(1)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_stay_within_their_family() {
        for family in Family::ALL {
            let [first, second, last] = [0, 1, u128::MAX].map(|it| address(family, it));
            assert_eq!([before(first), after(first)], [None, Some(second)]);
            assert_eq!([before(second), after(last)], [Some(first), None]);
        }
    }
}
