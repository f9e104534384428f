// fmt's implementation, compiled once. Other files include <fmt/core.h>, which saves each of them
// several seconds.

#include <fmt/format-inl.h>

template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(locale_ref);
template char fmt::detail::decimal_point_impl<char>(locale_ref);
